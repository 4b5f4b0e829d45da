"""Accounts for userdata that cloud-init runs: what it holds, what became of it, and what that means for the launch."""
