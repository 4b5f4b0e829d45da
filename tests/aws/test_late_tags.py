"""A default stands in for a tag that is absent, and not for one that is late."""

from datetime import timedelta

import pytest
from harness import until

CONFIG = {"steps": [{"file": "WORK/stage", "content": "{{ tag('Stage', default='dev') }}"}]}
WAITING = 'no tag \\"Stage'


@pytest.mark.parametrize("in_imds", [True, False])
def test_a_new_instances_late_tag_wins_over_the_default(host, fleet, in_imds):
    fleet.instance.tags_in_imds = in_imds
    runner = host.start(CONFIG)
    until(lambda: WAITING in host.read_log())
    fleet.instance.tags["Stage"] = "prod"
    assert runner.wait() == 0
    assert host.lines("stage") == ["prod"]


def test_the_default_holds_at_once_when_other_tags_have_come(host, fleet):
    fleet.instance.tags["Name"] = "web"
    host.succeed(CONFIG)
    assert host.lines("stage") == ["dev"]
    assert WAITING not in host.read_log()


def test_the_default_holds_at_once_on_an_old_instance(host, aws):
    aws.instance.pending_time -= timedelta(hours=1)
    host.succeed(CONFIG)
    assert host.lines("stage") == ["dev"]
    assert WAITING not in host.read_log()


def test_the_wait_for_tags_that_never_come_leaves_the_step_its_time(host, aws):
    host.succeed({"steps": [{**CONFIG["steps"][0], "timeout": "16s"}]})
    assert host.lines("stage") == ["dev"]
