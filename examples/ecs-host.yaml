# A host of an ECS cluster, on the ECS-optimized Amazon Linux 2023 image. It counts as launched only once it has
# joined the cluster, and it drains its tasks before a scale-in or a Spot interruption.
#
#   Userdata:  systemctl disable --now --no-block ecs
#              bootstrap-agent run --detach s3://acme-boot/ecs-host/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/ecs-host.yaml --tag Cluster=prod --life scale-in -- --detach
#
# ecs.service is ordered after cloud-final, so it cannot start while the userdata runs: hence --detach.
# The first line keeps it from starting the moment the userdata returns, unconfigured, and joining the
# cluster named "default". Leave that line out if ecs.service is disabled in your image.
#
# The group needs a launch hook and a termination hook, each with "bootstrap" in its name.
# For the drain's commands, the role needs ecs:UpdateContainerInstancesState and ecs:DescribeContainerInstances.
deadline: 10m
drain_deadline: 30m
evidence: s3://acme-logs/boot/ecs/

vars:
  cluster: "{{ tag('Cluster') }}"

env:
  AWS_REGION: "{{ instance.region }}"
  CLUSTER: "{{ vars.cluster }}"

steps:
  - name: tools
    package: [awscli-2, jq]
  - name: cluster
    edit: /etc/ecs/ecs.config
    match: ^ECS_CLUSTER=
    line: "ECS_CLUSTER={{ vars.cluster }}"
  - name: keep tasks from IMDS
    edit: /etc/ecs/ecs.config
    match: ^ECS_AWSVPC_BLOCK_IMDS=
    line: ECS_AWSVPC_BLOCK_IMDS=true
  - service: ecs
    restart_on: [cluster, keep tasks from IMDS]

  - name: joined
    wait:
      run: |
        curl -fsS --noproxy '*' http://127.0.0.1:51678/v1/metadata |
          jq -e '.Cluster == env.CLUSTER and (.ContainerInstanceArn // "") != ""' >/dev/null
    timeout: 5m
  # Kept now, so that the drain works even if the ECS agent has died by then.
  - name: container instance
    run: curl -fsS --noproxy '*' http://127.0.0.1:51678/v1/metadata | jq -er .ContainerInstanceArn
    capture: container_instance

on_terminate:
  # The call exits 0 even when it lists the instance under `failures`, so its answer is checked.
  - name: start draining
    when: &joined vars.container_instance is defined
    run: |
      status=$(aws ecs update-container-instances-state --cluster "$CLUSTER" --container-instances "$ARN" \
        --status DRAINING --query 'containerInstances[0].status' --output text)
      echo "$status"
      [ "$status" = DRAINING ]
    env: &instance
      ARN: "{{ vars.container_instance }}"
    retries: 5
  # The hook gets heartbeats meanwhile, and CONTINUE at drain_deadline at the latest.
  - name: tasks gone
    when: *joined
    wait:
      run: |
        left=$(aws ecs describe-container-instances --cluster "$CLUSTER" --container-instances "$ARN" \
          --query 'containerInstances[0].sum([runningTasksCount, pendingTasksCount])' --output text)
        echo "tasks left: $left"
        [ "$left" = 0 ]
    env: *instance
    every: 10s

health:
  check: http://127.0.0.1:51678/v1/metadata
  every: 1m
  failures: 10
