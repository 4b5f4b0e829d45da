"""Reads userdata before a launch, for `validate` and `rehearse`. Nothing here runs any of it."""
