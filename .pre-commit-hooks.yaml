- id: bootstrap-agent-validate
  name: validate bootstrap-agent configs
  description: Checks each config offline, and lists every problem as file:line:column.
  entry: bootstrap-agent validate
  language: python
  # Not every YAML file is a config. Set `files` to say which of yours are.
  files: (^|/)bootstrap(-agent)?/.*\.ya?ml$|\.bootstrap\.ya?ml$
