# A Buildkite runner on Amazon Linux 2023, with builds and Docker's data on instance store where the type has it.
# It finishes its job before a scale-in, and cancels it shortly before a Spot interruption.
#
#   Userdata:  bootstrap-agent run s3://acme-boot/ci-runner/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/ci-runner.yaml --tag Queue=linux --life spot
#
# The group needs a launch hook and a termination hook, each with "bootstrap" in its name.
deadline: 15m
drain_deadline: 2h
evidence: s3://acme-logs/boot/ci/

vars:
  queue: "{{ tag('Queue', default='default') }}"
  version: 3.87.0

steps:
  - name: packages
    package: [docker, git, mdadm]
  # Several disks are striped, by mdadm. With none, /scratch is a folder on the root volume.
  - name: scratch
    mount: /scratch
    from: instance-store
    type: xfs
    format: true
    options: noatime
    optional: true
  - name: account
    user: buildkite-agent
    groups: [docker]
    home: /var/lib/buildkite-agent
    system: true

  - name: docker settings
    edit: /etc/docker/daemon.json
    merge:
      data-root: /scratch/docker
      log-driver: local
  - name: runner
    fetch: "s3://acme-releases/buildkite-agent/{{ vars.version }}/linux-{{ host.arch }}.tar.gz"
    to: /opt/buildkite-agent
    extract: true
  - name: runner settings
    file: /etc/buildkite-agent/buildkite-agent.cfg
    owner: root:buildkite-agent
    mode: "0640"
    content: |
      token="{{ ssm('/ci/agent-token') }}"
      name="{{ instance.id }}-%spawn"
      tags="queue={{ vars.queue }},arch={{ host.arch }},instance-type={{ instance.type }}"
      build-path="/scratch/builds"
  - name: unit
    file: /etc/systemd/system/buildkite-agent.service
    content: |
      [Unit]
      Description=Buildkite agent
      Wants=network-online.target docker.service
      After=network-online.target docker.service

      [Service]
      User=buildkite-agent
      # Instance store is blank after a stop, so the folder is made at each start.
      ExecStartPre=+/usr/bin/install -d -o buildkite-agent -g buildkite-agent /scratch/builds
      ExecStart=/opt/buildkite-agent/buildkite-agent start --config /etc/buildkite-agent/buildkite-agent.cfg
      Restart=on-failure
      RestartSec=5
      # TERM goes to the runner alone, which then finishes its job.
      KillMode=mixed
      TimeoutStopSec=2h

      [Install]
      WantedBy=multi-user.target
  - service: docker
    restart_on: [docker settings]
  - name: docker answers
    wait: {run: docker info >/dev/null}
    as: buildkite-agent
    timeout: 2m

# Not in `steps`, so that an instance in a warm pool takes no jobs.
on_service:
  - service: buildkite-agent
    restart_on: [runner, runner settings, unit]

on_terminate:
  - name: finish the job
    service: buildkite-agent
    state: stopped
    enabled: false
    timeout: "{{ [termination.seconds_left - 30, 1] | max }}"
  # If time ran out, QUIT has the runner cancel its job and say so, rather than vanish.
  - name: cancel the job
    run: |
      pid=$(systemctl show --property MainPID --value buildkite-agent)
      [ "$pid" != 0 ] || exit 0
      kill -QUIT "$pid"
      tail --pid "$pid" -f /dev/null
    timeout: 25s
    always: true

health:
  check: {run: docker info >/dev/null}
  every: 1m
  timeout: 30s
  failures: 5
