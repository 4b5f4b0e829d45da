"""Boots the agent under Debian's systemd and cloud-init, in a container or in QEMU."""
