# What `make demo` boots. vars.home is a temporary folder, given with --var.
deadline: 2m
evidence: {to: s3://demo-logs/boot/, successes: true}
vars:
  home: /opt/demo
  stage: "{{ tag('Stage') }}"
  db_password: "{{ secret(vars.stage ~ '/db', 'password') }}"

steps:
  - name: release
    fetch: s3://demo-releases/app.tar.gz
    to: "{{ vars.home }}"
    extract: true
    strip: 1

  - name: settings
    fetch: s3://demo-config/settings.json
    to: "{{ vars.home }}/settings.json"
    template: true

  - name: migrate
    run: [python3, app.py, migrate]
    cwd: "{{ vars.home }}"

  # On a real host this would be a `service` step.
  - name: start
    run: python3 app.py serve >server.log 2>&1 &
    cwd: "{{ vars.home }}"

  # The server takes any free port, and writes down which.
  - name: listening
    wait: "{{ vars.home }}/port"
    timeout: 30s
  - name: port
    run: [cat, "{{ vars.home }}/port"]
    capture: port

  - name: healthy
    wait: "http://127.0.0.1:{{ vars.port }}/health"
    timeout: 30s
