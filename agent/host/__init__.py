"""Processes, durable writes, locks, systemd and the machine's own identity."""
