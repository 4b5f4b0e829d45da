"""The runner and the guard: the one way into a run, and the one way to settle it."""
