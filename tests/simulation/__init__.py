"""Deterministic simulation: the shipped runner, guard, watcher and listeners, in a model of all around them."""
