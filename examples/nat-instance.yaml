# A NAT instance on Amazon Linux 2023. It takes over an Elastic IP and the private subnets' default routes.
#
#   Userdata:  bootstrap-agent run s3://acme-boot/nat/FINGERPRINT.yaml
#   Try it:    bootstrap-agent rehearse examples/nat-instance.yaml --tag Nat=eu-west-1a
#
# Run one in each zone, in a group of one. Give the instance, its address and its route tables the same Nat tag.
deadline: 15m
evidence: s3://acme-logs/boot/nat/

vars:
  nat: "{{ tag('Nat') }}"

steps:
  - name: packages
    package: nftables
  - name: forwarding
    file: /proc/sys/net/ipv4/ip_forward
    content: "1"
  - name: rules
    file: /etc/sysconfig/nftables.conf
    content: |
      table ip nat {
        chain postrouting {
          type nat hook postrouting priority srcnat
          ip saddr { 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16 } masquerade
        }
      }
  - service: nftables
    restart_on: rules

  - name: source check
    aws: ec2.ModifyInstanceAttribute
    with: {InstanceId: "{{ instance.id }}", SourceDestCheck: {Value: false}}
  # The instance that this one replaces may take minutes to let go of it.
  - name: address
    attach: address
    tags: {Nat: "{{ vars.nat }}"}
    timeout: 10m

  - name: route tables
    aws: ec2.DescribeRouteTables
    with:
      Filters: [{Name: "tag:Nat", Values: ["{{ vars.nat }}"]}]
    query: RouteTables[].RouteTableId
    capture: tables
  # One of these two fits each table: it has no default route yet, or has its predecessor's.
  - name: new routes
    aws: ec2.CreateRoute
    each: "{{ vars.tables }}"
    with: &route {RouteTableId: "{{ item }}", DestinationCidrBlock: 0.0.0.0/0, InstanceId: "{{ instance.id }}"}
    allow: RouteAlreadyExists
    idempotent: true
  - name: old routes
    aws: ec2.ReplaceRoute
    each: "{{ vars.tables }}"
    with: *route
