"""After the launch: the watcher, health checks, and userdata that never came."""
