"""The `doctor` command: it checks, on an instance, all that a boot relies on. The checks only read."""
