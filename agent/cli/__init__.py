"""Argument parsing, and what a person sees. Imports the rest only when a command needs it."""

# A link to the program that has one of these names runs that command.
CFN_HELPERS = ("cfn-init", "cfn-signal", "cfn-get-metadata", "cfn-hup")
