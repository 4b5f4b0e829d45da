"""`fleet`: the boots under an evidence prefix, by cause."""
