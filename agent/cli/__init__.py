"""Argument parsing, and what a person sees. Imports the rest only when a command needs it."""

CFN_HELPERS = ("cfn-init", "cfn-signal", "cfn-get-metadata", "cfn-hup")  # a link of such a name runs that command
