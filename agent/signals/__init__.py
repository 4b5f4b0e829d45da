"""Tells a verdict to those who wait for it. Each listener has a module."""
