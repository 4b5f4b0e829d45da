"""One module a listener."""
