"""After the launch: the watcher, health checks, and what an image asks of every instance."""
