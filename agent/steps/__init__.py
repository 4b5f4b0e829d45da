"""One module a step kind: a frozen dataclass of its options, and what it does."""
