"""The `rehearse` command: it plays a whole boot on loopback, against a simulated AWS."""
