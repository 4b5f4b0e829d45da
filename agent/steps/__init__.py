"""The step kinds. Each has a module with a frozen dataclass, which declares its options and does its work."""
