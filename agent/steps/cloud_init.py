from __future__ import annotations

import itertools
from dataclasses import dataclass

from agent.deadline import POLL_SECONDS
from agent.errors import AgentError, Relieved, Stopped
from agent.host.cloud_init import NEAR_SECONDS, CloudInit, commands_named
from agent.host.durable import sync_disks
from agent.host.layout import Layout
from agent.promise import bounds
from agent.promise.cloud_init import ABSENT, place, why_failed
from agent.promise.second_run import CLAIM, Meeting
from agent.state.cfn_signals import sent_by_userdata
from agent.state.run import Run
from agent.steps.action import Action, Context
from agent.steps.options import LINE, option
from agent.steps.script import refuse_own_failure
from agent.terminal import shorten

NAME = "cloud-init"
CODE = "cloud_init_failed"
POLLS_A_LOOK = 10  # at its processes, which costs more than a look for its result
START_SECONDS = 10  # for a `run` that userdata left in the background to show itself
_PASSED = "cloud-init"  # the file that holds the last boot in which it ended well


@dataclass(frozen=True)
class AwaitCloudInit(Action):
    """No config names this kind. It ends when cloud-init does, and passes only if all of that went well."""

    local = True

    cloud_init: str = option(LINE, "Who asked for it: the userdata, or the image.")

    def apply(self, context: Context) -> bool:
        assert context.launch
        run, cloud_init = context.launch, CloudInit(context.layout)
        passed_in = run.store.private(_PASSED) or 0
        try:
            self._wait(cloud_init, run, context)
            if why := why_failed(cloud_init.report(), run.record.boots - passed_in - 1, bool(passed_in)):
                raise absent() if why == ABSENT else AgentError(CODE, shorten(why, 600), "see /var/log/cloud-init.log")
            refuse_own_failure(sent_by_userdata(context.layout, run.record, lambda: _instance_id(context)), CODE)
        except AgentError:
            context.output(cloud_init.last_output())
            raise
        sync_disks()  # or a power cut could keep the record of this step and lose the scripts' work
        if cloud_init.is_reboot_near():  # the next boot's scripts count too, and no step may be cut off
            run.save_private(_PASSED, run.record.boots)
            context.progress, patience = "waiting for its reboot", context.deadline.at_most(NEAR_SECONDS + 60)
            while not patience.stopped() and cloud_init.is_reboot_near():
                patience.sleep(0.5)
            context.deadline.check()
            if run.machine.is_stopping():
                raise Stopped("terminated", "the system is going down")
        return False

    def _wait(self, cloud_init: CloudInit, run: Run, context: Context) -> None:
        deadline = context.deadline
        for polls in itertools.count():
            heed_second_run(run)
            if cloud_init.has_result() or (polls % POLLS_A_LOOK == 0 and not cloud_init.is_at_work()):
                break
            context.meanwhile()
            deadline.sleep(POLL_SECONDS)
            if deadline.stopped():
                raise AgentError(CODE, f"cloud-init was still {place(cloud_init.report())}", "find what it waits for")
        patience = deadline.at_most(START_SECONDS)
        while not patience.stopped() and _is_run_starting(context.layout):
            heed_second_run(run)
            patience.sleep(POLL_SECONDS)


def _instance_id(context: Context) -> str:
    from agent.aws.imds import is_disabled  # not above: it loads requests, and is seldom needed

    return "" if is_disabled() else context.aws.instance.identity(context.deadline.at_most(bounds.IMDS)).id


def _is_run_starting(layout: Layout) -> bool:
    return any("run" in argv for _, argv in commands_named("bootstrap-agent", layout.root))


def heed_second_run(run: Run) -> None:
    """Step aside or fail, if a second `run` has asked for that."""
    if not run.machine.lock(CLAIM).holder():
        return
    if run.store.recall(CLAIM) == Meeting.RELIEVE.value:
        raise Relieved
    raise AgentError(
        "bad_usage",
        "`bootstrap-agent run` was called a second time, and an instance has one launch",
        "keep one call, with both the flag and the config: bootstrap-agent run --after-cloud-init CONFIG",
    )


def absent() -> AgentError:
    return AgentError(CODE, ABSENT, "install and enable it; or leave out --after-cloud-init, and give `run` the script")
