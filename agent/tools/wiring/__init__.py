"""Checks a CloudFormation template's userdata, hooks, timeouts and role against each other, for `validate`."""
