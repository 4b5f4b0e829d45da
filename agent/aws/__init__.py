"""IMDS, credentials, S3 and HTTP: the only importers of requests and boto3."""
