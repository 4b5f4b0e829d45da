"""Turns a config into steps, and runs them in order."""
