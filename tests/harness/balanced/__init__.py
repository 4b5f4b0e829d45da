"""A fleet behind a real proxy: HAProxy, instances of a small server, clients, and a group that drives them."""
