"""The `fleet` command: it reads the boots under an evidence prefix, and groups the failures by cause."""
