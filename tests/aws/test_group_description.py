"""The desired capacity is read in the unit in which the instances are weighed."""

import pytest

from agent.aws.group import read_description
from agent.deadline import Deadline


@pytest.mark.parametrize(
    ("unit", "weights", "desired", "weights_read"),
    [
        ({}, [None, None], 8, [1, 1]),
        ({"DesiredCapacityType": "units"}, ["4", "2"], 8, [4, 2]),
        ({"DesiredCapacityType": "vcpu"}, ["4", "4"], 8, [4, 4]),
        ({"DesiredCapacityType": "vcpu"}, [None, None], 2, [1, 1]),
    ],
)
def test_the_desired_capacity_matches_the_weights(unit, weights, desired, weights_read):
    instances = [{"InstanceId": f"i-{number}", "WeightedCapacity": weight} for number, weight in enumerate(weights)]
    reply = {"AutoScalingGroups": [{"DesiredCapacity": 8, "Instances": instances, **unit}]}

    group = read_description(lambda *_arguments, **_parameters: reply, "web", Deadline(60))

    assert group.desired_capacity == desired
    assert [member.weight for member in group.members] == weights_read
