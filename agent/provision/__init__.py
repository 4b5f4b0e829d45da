"""What steps do to the host: packages, users, units, disks and archives."""
