"""What each example needs to find in AWS."""

import hashlib
import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

from agent.host.facts import host_facts

FOLDER = Path(__file__).parents[2] / "examples"
S3_FOLDER = FOLDER / "s3"
PASSWORD = "correct-horse-battery"
_ARCH = host_facts()["arch"]
_DATABASE = json.dumps({"password": PASSWORD})


def _archive(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


class Example(NamedTuple):
    name: str
    tags: dict
    objects: dict  # These are by URL, and come beside those in S3_FOLDER.
    parameters: dict
    secure_parameters: dict
    secrets: dict
    lives: tuple  # These are played after the launch.
    run_flags: tuple = ()
    # These are for --reply. The simulator has too little of EC2 for such examples, so tests/peers boots them.
    replies: tuple = ()

    @property
    def path(self):
        return FOLDER / f"{self.name}.yaml"

    def rehearsal_flags(self, directory):
        """The objects are written to files in the directory."""
        files = {url: directory / f"object-{number}" for number, url in enumerate(self.objects)}
        for url, file in files.items():
            file.write_bytes(self.objects[url])
        given = {
            "--object": files,
            "--tag": self.tags,
            "--parameter": self.parameters,
            "--secure-parameter": self.secure_parameters,
            "--secret": self.secrets,
        }

        flags = [f"--s3={S3_FOLDER}"]
        for flag, values in given.items():
            flags += [f"{flag}={key}={value}" for key, value in values.items()]
        flags += [f"--reply={call}={json.dumps(reply)}" for call, reply in self.replies]
        flags += [f"--life={life}" for life in self.lives]
        return [*flags, "--", *self.run_flags]

    def put_in(self, aws):
        """The same data, for a test that has a simulated AWS of its own."""
        files = [path for path in S3_FOLDER.rglob("*") if path.is_file()]
        objects = {f"s3://{path.relative_to(S3_FOLDER)}": path.read_bytes() for path in files}
        objects.update(self.objects)
        for url, content in objects.items():
            bucket, _, key = url.removeprefix("s3://").partition("/")
            aws.s3.put(bucket, key, content)
        aws.s3.create("acme-logs")
        aws.instance.tags.update(self.tags)
        for name, value in self.parameters.items():
            aws.parameters.put(name, value)
        for name, value in self.secure_parameters.items():
            aws.parameters.put(name, value, secure=True)
        for name, value in self.secrets.items():
            aws.secrets.put(name, value)


_WEB = _archive("web/bin/web")
EXAMPLES = [
    Example(
        "web-service",
        tags={"Stage": "prod"},
        objects={f"s3://acme-releases/web/1.4.2/web-{_ARCH}.tar.gz": _WEB},
        parameters={"/prod/web/release": f"1.4.2:{hashlib.sha256(_WEB).hexdigest()}"},
        secure_parameters={},
        secrets={"prod/web/db": _DATABASE},
        lives=(),
    ),
    Example(
        "ecs-host",
        tags={"Cluster": "prod"},
        objects={},
        parameters={},
        secure_parameters={},
        secrets={},
        lives=(),
        run_flags=("--detach",),
    ),
    Example(
        "ci-runner",
        tags={"Queue": "linux"},
        objects={f"s3://acme-releases/buildkite-agent/3.87.0/linux-{_ARCH}.tar.gz": _archive("buildkite-agent")},
        parameters={},
        secure_parameters={"/ci/agent-token": PASSWORD},
        secrets={},
        lives=("spot",),
    ),
    Example(
        "codedeploy-target",
        tags={"Stage": "prod"},
        objects={"s3://aws-codedeploy-us-east-1/latest/codedeploy-agent.noarch.rpm": b"a package"},
        parameters={"/prod/orders/db-host": "orders.db.internal"},
        secure_parameters={},
        secrets={"prod/orders/db": _DATABASE},
        lives=(),
    ),
    Example(
        "nat-instance",
        tags={"Nat": "a"},
        objects={},
        parameters={},
        secure_parameters={},
        secrets={},
        lives=(),
        replies=(("ec2.DescribeRouteTables", {"RouteTables": [{"RouteTableId": "rtb-1"}]}),),
    ),
    Example(
        "search-node",
        tags={},
        objects={},
        parameters={},
        secure_parameters={},
        secrets={"search/tls": json.dumps(dict.fromkeys(("ca.crt", "tls.crt", "tls.key"), PASSWORD))},
        lives=(),
        replies=(
            ("attach.volume", {"tags": {"Name": "data-1"}}),
            ("autoscaling.DescribeAutoScalingGroups", {"AutoScalingGroups": [{"DesiredCapacity": 3}]}),
        ),
    ),
]
