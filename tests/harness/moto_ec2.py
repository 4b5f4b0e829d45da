"""moto's EC2 behind the simulator, which adds what moto lacks: the role's policy, and one holder at a time."""

import threading

import boto3
import requests

from agent.tools.simulator import Hook, policy
from agent.tools.simulator.replies import AwsError
from agent.tools.simulator.server import Reply

_RESOURCES = {
    "VolumeId": "volume",
    "AllocationId": "elastic-ip",
    "NetworkInterfaceId": "network-interface",
    "RouteTableId": "route-table",
    "InstanceId": "instance",
}


class Ec2:
    def __init__(self, url):
        self.url = url
        self._one_at_a_time = threading.Lock()
        self.session = boto3.session.Session("testing", "testing", region_name="us-east-1")
        self.client = self.session.client("ec2", endpoint_url=url)
        self.vpc = self.client.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        subnet = self.client.create_subnet(VpcId=self.vpc, CidrBlock="10.0.1.0/24", AvailabilityZone="us-east-1a")
        self.subnet = subnet["Subnet"]["SubnetId"]

    def instance(self):
        reply = self.client.run_instances(ImageId="ami-12345678", MinCount=1, MaxCount=1, SubnetId=self.subnet)
        return reply["Instances"][0]["InstanceId"]

    def launch(self, aws):
        """Make the simulated instance one of moto's, in a stack and a group."""
        aws.instance.id = self.instance()
        aws.fallback = self._serve
        aws.add_stack()
        aws.add_group(hooks=[Hook("bootstrap-launch")])

    def make(self, kind, zone="us-east-1a", **tags):
        resource_id = self._create(kind, zone)
        tag_list = [{"Key": key, "Value": value} for key, value in tags.items()]
        self.client.create_tags(Resources=[resource_id], Tags=tag_list)
        return resource_id

    def holder(self, resource_id):
        """Return the instance that the resource is attached to, or None."""
        if resource_id.startswith("vol-"):
            [volume] = self.client.describe_volumes(VolumeIds=[resource_id])["Volumes"]
            attachments = volume["Attachments"]
            return attachments[0]["InstanceId"] if attachments else None
        if resource_id.startswith("eni-"):
            reply = self.client.describe_network_interfaces(NetworkInterfaceIds=[resource_id])
            [interface] = reply["NetworkInterfaces"]
            return interface.get("Attachment", {}).get("InstanceId") or None
        address = self.client.describe_addresses(AllocationIds=[resource_id])["Addresses"][0]
        return address.get("InstanceId") or None

    def _create(self, kind, zone):
        if kind == "volume":
            return self.client.create_volume(Size=1, AvailabilityZone=zone)["VolumeId"]
        if kind == "address":
            return self.client.allocate_address(Domain="vpc")["AllocationId"]
        if kind == "interface":
            reply = self.client.create_network_interface(SubnetId=self.subnet)
            return reply["NetworkInterface"]["NetworkInterfaceId"]
        assert kind == "table"
        return self.client.create_route_table(VpcId=self.vpc)["RouteTable"]["RouteTableId"]

    def _serve(self, aws, request):
        with self._one_at_a_time:
            self._authorize(aws, request)
            self._refuse_if_held(request)
            http = request.http
            headers = {name: http.headers[name] for name in ("authorization", "content-type")}
            with requests.Session() as session:
                session.trust_env = False
                reply = session.post(self.url, http.body, headers=headers)
            return Reply(reply.status_code, reply.content)

    def _authorize(self, aws, request):
        """Enforce the policy on each resource that the call acts on. A route's target is not one."""
        named = {request.params[key]: kind for key, kind in _RESOURCES.items() if key in request.params}
        if request.call.action.endswith("Route"):
            named = {request.params["RouteTableId"]: "route-table"}
        for name, kind in named.items():
            tags = self.client.describe_tags(Filters=[{"Name": "resource-id", "Values": [name]}])["Tags"]
            context = {f"aws:ResourceTag/{tag['Key']}": tag["Value"] for tag in tags}
            policy.authorize(aws, request, aws.instance.arn("ec2", f"{kind}/{name}"), context)
        if not named:
            policy.authorize(aws, request)

    def _refuse_if_held(self, request):
        action = request.call.action
        params = request.params
        if action == "AttachVolume" and self.holder(params["VolumeId"]):
            raise AwsError(400, "VolumeInUse", "It is already attached to an instance")
        if action == "AttachNetworkInterface" and self.holder(params["NetworkInterfaceId"]):
            raise AwsError(400, "InvalidNetworkInterface.InUse", "It is currently in use")
