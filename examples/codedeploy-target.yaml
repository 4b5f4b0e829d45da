# A host that CodeDeploy deploys to, on Amazon Linux 2023. These steps prepare it; the application comes afterwards.
#
#   Userdata:  bootstrap-agent run s3://acme-boot/codedeploy-target/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/codedeploy-target.yaml --tag Stage=prod
#
# The appspec's BeforeInstall hook must run `bootstrap-agent status --wait`. That gate is all that keeps a
# deployment off a broken host: it fails the deployment, and CodeDeploy then abandons the launch.
deadline: 10m
evidence: s3://acme-logs/boot/orders/

signals:
  codedeploy: true

vars:
  stage: "{{ tag('Stage') }}"

steps:
  - name: runtime
    package: java-21-amazon-corretto-headless
  - name: account
    user: orders
    system: true
  - name: home
    directory: /opt/orders
    owner: orders:orders
  - name: settings
    file: /etc/orders/settings.json
    owner: root:orders
    mode: "0640"
    content: |
      {
        "stage": {{ vars.stage | tojson }},
        "db_host": {{ ssm('/' ~ vars.stage ~ '/orders/db-host') | tojson }},
        "db_password": {{ secret(vars.stage ~ '/orders/db', 'password') | tojson }}
      }

  # Even after a failure: with no CodeDeploy agent to run the gate, the deployment could only time out.
  - name: codedeploy package
    fetch: "s3://aws-codedeploy-{{ instance.region }}/latest/codedeploy-agent.noarch.rpm"
    to: /var/cache/codedeploy-agent.noarch.rpm
    always: true
  - name: codedeploy agent
    package: [ruby, /var/cache/codedeploy-agent.noarch.rpm]
    always: true

# Failures count from its first pass, which comes with the first deployment. Allow for the restart in each later one.
health:
  check: http://127.0.0.1:8080/health
  every: 30s
  failures: 20
