# An Elasticsearch data node, on an image that has the package. Its data is on a volume that outlives the instance.
#
#   Userdata:  bootstrap-agent run s3://acme-boot/search/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/search-node.yaml
#
# Make one volume for each node, in the group's zones, with the tag Cluster=search and a Name.
deadline: 20m
evidence: s3://acme-logs/boot/search/

steps:
  - name: volume
    attach: volume
    tags: {Cluster: search}
    device: /dev/xvdh
    capture: volume
    timeout: 10m
  - name: data
    mount: /var/lib/elasticsearch
    from: /dev/xvdh
    type: xfs
    format: true
  # The user's number may differ from that on the last image.
  - name: owner
    directory: /var/lib/elasticsearch
    owner: elasticsearch:elasticsearch
    recursive: true

  - name: certificates
    file: "/etc/elasticsearch/certs/{{ item }}"
    content: "{{ secret('search/tls', item) }}"
    each: [ca.crt, tls.crt, tls.key]
    owner: root:elasticsearch
    mode: "0640"
  - name: size
    aws: autoscaling.DescribeAutoScalingGroups
    with: {AutoScalingGroupNames: ["{{ instance.group }}"]}
    query: AutoScalingGroups[0].DesiredCapacity
    capture: size
  - name: settings
    edit: /etc/elasticsearch/elasticsearch.yml
    merge:
      node.name: "{{ vars.volume.tags.Name }}"
      node.attr.zone: "{{ instance.zone }}"
      network.host: [_local_, "{{ instance.private_ip }}"]
      gateway.expected_data_nodes: "{{ vars.size }}"
  - service: elasticsearch
    restart_on: [certificates, settings]
  # The certificate must name localhost. Without anonymous access, wait for tcp://localhost:9200.
  - name: up
    wait: https://localhost:9200/_cluster/health?local=true
    ca: /etc/elasticsearch/certs/ca.crt
    timeout: 5m
