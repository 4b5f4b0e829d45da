# A web service behind nginx, on Amazon Linux 2023. It also works from a warm pool.
#
#   Userdata:  bootstrap-agent run s3://acme-boot/web-service/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/web-service.yaml --s3 examples/s3 --tag Stage=prod
#
# The group needs a launch hook with "bootstrap" in its name and DefaultResult ABANDON.
deadline: 10m
evidence: s3://acme-logs/boot/web/

vars:
  stage: "{{ tag('Stage') }}"
  # One parameter holds both, so that a launch in mid-release cannot pair a version with another's digest.
  release: "{{ ssm('/' ~ vars.stage ~ '/web/release') }}"  # VERSION:SHA256
  version: "{{ vars.release.split(':') | first }}"
  sha256: "{{ vars.release.split(':') | last }}"
  port: 8080

steps:
  - name: nginx package
    package: nginx
  # `needs` lets the release arrive while the package installs.
  - name: account
    user: web
    system: true
    needs: []
  - name: release
    fetch: "s3://acme-releases/web/{{ vars.version }}/web-{{ host.arch }}.tar.gz"
    sha256: "{{ vars.sha256 }}"
    to: "/opt/web/releases/{{ vars.version }}"
    extract: true
    strip: 1
    needs: []

  - name: current
    link: /opt/web/current
    to: "/opt/web/releases/{{ vars.version }}"
  - name: settings
    file: /etc/web/settings.json
    owner: root:web
    mode: "0640"
    content: |
      {
        "listen": "127.0.0.1:{{ vars.port }}",
        "stage": {{ vars.stage | tojson }},
        "instance": {{ instance.id | tojson }},
        "db_password": {{ secret(vars.stage ~ '/web/db', 'password') | tojson }}
      }
  - name: unit
    file: /etc/systemd/system/web.service
    content: |
      [Unit]
      Description=The web service
      Wants=network-online.target
      After=network-online.target

      [Service]
      User=web
      ExecStart=/opt/web/current/bin/web --settings /etc/web/settings.json
      Restart=always
      RestartSec=2
      StateDirectory=web
      ProtectSystem=strict
      PrivateTmp=yes
      NoNewPrivileges=yes

      [Install]
      WantedBy=multi-user.target
  # A change gets a new key, so that a rollback to this config finds the file that went with it.
  - name: site
    fetch: s3://acme-config/web/nginx-v1.conf
    to: /etc/nginx/nginx.conf
    template: true
  - name: check site
    run: [nginx, -t]

# A warmed instance starts nothing until it is about to serve.
on_service:
  - service: web
    restart_on: [release, current, settings, unit]
  - service: nginx
    restart_on: [nginx package, site]

# It must pass before the instance enters service. It should not touch the database:
# an outage there would have the whole fleet replaced.
health:
  check: http://127.0.0.1/health
  every: 15s
  failures: 4
