from __future__ import annotations

import itertools
from dataclasses import dataclass

from agent.deadline import POLL_SECONDS
from agent.errors import AgentError, Relieved
from agent.host.cloud_init import CloudInit, commands_named
from agent.host.durable import sync_disks
from agent.host.locks import Lock
from agent.promise.cloud_init import ABSENT, place, why_failed
from agent.promise.second_run import CLAIM, IMAGE
from agent.state.cfn_signals import sent_by_userdata
from agent.steps.action import Action, Context
from agent.steps.options import LINE, option
from agent.steps.script import refuse_own_failure
from agent.terminal import shorten

NAME = "cloud-init"
CODE = "cloud_init_failed"
POLLS_A_LOOK = 10  # at its processes, which costs more than a look for its result
START_SECONDS = 10  # for a `run` that userdata left in the background to show itself


@dataclass(frozen=True)
class AwaitCloudInit(Action):
    """No config names this kind. It ends when cloud-init does, and passes only if all of that went well."""

    local = True

    cloud_init: str = option(LINE, "Who asked for it: the userdata, or the image.")

    def apply(self, context: Context) -> bool:
        assert context.record
        cloud_init = CloudInit(context.layout)
        try:
            self._wait(cloud_init, context)
            if why := why_failed(cloud_init.report(), context.record.boots):
                raise absent() if why == ABSENT else AgentError(CODE, shorten(why, 600), "see /var/log/cloud-init.log")
            refuse_own_failure(sent_by_userdata(context.layout, context.record), CODE)
        except AgentError:
            context.output(cloud_init.last_output())
            raise
        sync_disks()  # or a power cut could keep the record of this step and lose the scripts' work
        return False

    def _wait(self, cloud_init: CloudInit, context: Context) -> None:
        deadline = context.deadline
        for polls in itertools.count():
            self._heed_second_run(context)
            if cloud_init.has_result() or (polls % POLLS_A_LOOK == 0 and not cloud_init.is_at_work()):
                break
            deadline.sleep(POLL_SECONDS)
            if deadline.stopped():
                raise AgentError(CODE, f"cloud-init was still {place(cloud_init.report())}", "find what it waits for")
        patience = deadline.at_most(START_SECONDS if self.cloud_init == IMAGE else 0)
        while not patience.stopped() and any(
            "run" in argv for _, argv in commands_named("bootstrap-agent", context.layout.root)
        ):
            self._heed_second_run(context)
            patience.sleep(POLL_SECONDS)

    def _heed_second_run(self, context: Context) -> None:
        if not Lock(context.layout.runtime / f"{CLAIM}.lock").holder():
            return
        if context.recall(CLAIM) == "relieve":
            raise Relieved
        raise AgentError(
            "bad_usage",
            "the userdata calls `bootstrap-agent run` a second time, and an instance has one launch",
            "keep one call, with both the flag and the config: bootstrap-agent run --after-cloud-init CONFIG",
        )


def absent() -> AgentError:
    return AgentError(CODE, ABSENT, "install and enable it; or leave out --after-cloud-init, and give `run` the script")
