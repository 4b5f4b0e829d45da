"""A whole boot played on loopback, against a simulated AWS."""
