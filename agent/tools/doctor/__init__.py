"""On-box checks of all that a boot relies on. They only read."""
