"""Argument parsing, and what a person sees. Imports the rest only when a command needs it."""
