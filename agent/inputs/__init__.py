"""What a config pulls in, found without running it: for the fingerprint, drift and the IAM policy."""
