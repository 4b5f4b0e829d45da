"""The manual's two alerts, as they are printed, against moto's SNS and CloudWatch."""

import json
import re
from pathlib import Path

import boto3
import pytest

PAGE = Path(__file__).parents[2] / "docs/aws-steps.md"


def recipe(call, command):
    [config] = [block for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", PAGE.read_text()) if call in block]
    return config.replace("/opt/app/bin/migrate", command)


@pytest.fixture
def client(moto_url, host, fleet):
    """Makes clients for the test itself, and points the agent at moto."""
    host.env.update({f"AWS_ENDPOINT_URL_{service}": moto_url for service in ("SNS", "CLOUDWATCH")})
    session = boto3.session.Session("testing", "testing", region_name="us-east-1")
    return lambda service: session.client(service, endpoint_url=moto_url)


def test_a_failure_is_published_to_the_topic(client, host, fleet):
    sns = client("sns")
    sqs = client("sqs")
    topic = sns.create_topic(Name="boot-alerts")["TopicArn"]
    queue = sqs.create_queue(QueueName="inbox")["QueueUrl"]
    attributes = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=attributes["QueueArn"])

    reason = host.fail(re.sub(r"arn:aws:sns:\S+", topic, recipe("sns.Publish", "exit 3")))

    [message] = sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10)["Messages"]
    text = json.loads(message["Body"])["Message"]
    assert text == f"{fleet.instance.id} failed in migrate (step_failed): {reason['message']}"


def test_a_failure_is_counted_in_the_metric(client, host, fleet):
    host.fail(recipe("cloudwatch.PutMetricData", "exit 3"))

    [metric] = client("cloudwatch").list_metrics(Namespace="Boot")["Metrics"]
    assert metric["MetricName"] == "Failures"
    assert metric["Dimensions"] == [{"Name": "Group", "Value": fleet.group.name}]
