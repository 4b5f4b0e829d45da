"""Turns AWS::CloudFormation::Init into a plan, and does the work of the cfn-* commands."""
