"""Synthesises each case in the file that is named, into out/NAME, or writes its error there. synthesise.ts does too."""

import importlib
import json
import runpy
import sys
from pathlib import Path

from aws_cdk import App, Duration, Environment, Stack
from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from bootstrap_agent_cdk import Bootstrap

ENV = Environment(account="123456789012", region="us-east-1")


def user_data(given):
    if "script" in given:
        return ec2.UserData.custom(given["script"])
    if "multipart" in given:
        multipart = ec2.MultipartUserData()
        multipart.add_user_data_part(ec2.UserData.for_linux(), None, True)
        return multipart
    return ec2.UserData.for_linux()


def launch_props(stack, given):
    instance = {
        "machine_image": ec2.MachineImage.generic_linux({"us-east-1": "ami-0123456789abcdef0"}),
        "instance_type": ec2.InstanceType("t3.micro"),
        "role": iam.Role(stack, "Role", assumed_by=iam.ServicePrincipal("ec2.amazonaws.com")),
        "user_data": user_data(given),
    }
    if "template" not in given:
        return {**instance, "spot_price": given.get("spot_price")}
    template = ec2.LaunchTemplate(stack, "Template", **instance)
    if given["template"] == "own":
        return {"launch_template": template}
    other = ec2.LaunchTemplate(stack, "Other") if given["template"] == "two" else None
    overrides = [autoscaling.LaunchTemplateOverrides(instance_type=instance["instance_type"], launch_template=other)]
    mixed = autoscaling.MixedInstancesPolicy(launch_template=template, launch_template_overrides=overrides)
    return {"mixed_instances_policy": mixed}


def update_policy(given):
    if given.get("update") == "rolling":
        return autoscaling.UpdatePolicy.rolling_update(min_instances_in_service=given.get("kept"))
    return autoscaling.UpdatePolicy.replacing_update() if given.get("update") == "replacing" else None


def build(app, given):
    stack = Stack(app, "web", env=ENV, stack_name=given.get("stack_name"))
    group = autoscaling.AutoScalingGroup(
        stack,
        "Group",
        vpc=ec2.Vpc.from_vpc_attributes(
            stack,
            "Vpc",
            vpc_id="vpc-0123456789abcdef0",
            private_subnet_ids=["subnet-0123456789abcdef0"],
            availability_zones=["unused"],
        ),
        min_capacity=given.get("min", 2),
        max_capacity=given.get("max", 4),
        update_policy=update_policy(given),
        signals=autoscaling.Signals.wait_for_count(given["signals"]) if "signals" in given else None,
        **launch_props(stack, given),
    )
    for name in ["Bootstrap", "Again"] if "twice" in given else ["Bootstrap"]:
        Bootstrap(
            stack,
            name,
            group=group,
            stage=given.get("stage", "hook"),
            evidence=given.get("evidence"),
            flags=given.get("flags", ()),
            timeout=Duration.minutes(given["minutes"]) if "minutes" in given else None,
            config=given.get("config"),
        )
    group.add_user_data(*given.get("later", []))


def synthesise(name, given):
    folder = Path("out", name)
    folder.mkdir(parents=True)
    app = App(outdir=str(folder), auto_synth=False, analytics_reporting=False, context=given.get("context"))
    try:
        if "module" in given:
            importlib.import_module(given["module"]).Web(app, "web")
        else:
            build(app, given)
        app.synth()
    except (ValueError, RuntimeError) as error:
        (folder / "error").write_text(str(error))


if __name__ == "__main__":
    cases_file, example_app = sys.argv[1:]
    for name, given in json.loads(Path(cases_file).read_text()).items():
        synthesise(name, given)
    # The example runs here too, as the CDK is slow to load.
    runpy.run_path(example_app, run_name="__main__")
