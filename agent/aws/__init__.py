"""Access to IMDS, AWS and the web. No other package imports requests or boto3."""
