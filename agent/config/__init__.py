"""Turns a config's text into a frozen plan, or reports every problem with its position."""
