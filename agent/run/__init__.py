"""The runner, the guard, the one way to settle, and the watcher."""
