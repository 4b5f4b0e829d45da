"""bootstrap-agent. The command line is the public surface; this package is not."""

__version__ = "0.2.0"
