"""AWS::CloudFormation::Init as a plan, and what the cfn-* commands are made of."""
