"""Finds what a config pulls in without running it, for the fingerprint, drift and the IAM policy."""
