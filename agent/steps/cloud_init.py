"""The built-in step that waits for cloud-init to end, and then judges how the userdata went."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass

from agent.aws import imds
from agent.aws.instance import read_notice
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError, Replaced
from agent.host import shutdown
from agent.host.cloud_init import CloudInit, commands_named
from agent.host.durable import sync_disks
from agent.host.shutdown import Shutdown
from agent.promise import bounds
from agent.promise.phases import LAUNCH
from agent.promise.second_run import CLAIM, SecondRunAction
from agent.state.run import CLOUD_INIT_HISTORY, Run
from agent.steps.action import Action, Context
from agent.steps.options import LINE, option
from agent.steps.own_signals import own_failure
from agent.userdata import account, judge, reboots
from agent.userdata.disks import DISK_MODULES, read_disks
from agent.userdata.findings import CODE, Finding, error_of, failures_among
from agent.userdata.output import explaining_lines
from agent.userdata.parts import SCRIPT_MODULES
from agent.userdata.records import Age, Records
from agent.userdata.scripts import ScriptTracker
from agent.userdata.unrun import is_meant_to_run

NAME = "cloud-init"
POLLS_A_SCAN = 5  # A scan of all processes costs more than a look for the result.
START_SECONDS = 10  # For a `run` that the userdata left in the background to show itself.
POWER_STATE_SECONDS = 60  # For the process that cloud-init leaves to check its condition, and ask for the shutdown.
JOURNAL_SECONDS = 5
_REBOOT_MARKERS = ("run/reboot-required", "run/reboot-needed")  # A package leaves one, and cloud-init looks for it.


@dataclass(frozen=True)
class AwaitCloudInit(Action):
    """No config names this kind. It ends when cloud-init does, and passes only if the judge finds no failure."""

    local = True

    cloud_init: str = option(LINE, "Who asked for it: the userdata, or the image.")

    def apply(self, context: Context) -> bool:
        assert context.launch
        _CloudInitWait(context.launch, context).wait_and_judge()
        return False


class _CloudInitWait:
    def __init__(self, run: Run, context: Context) -> None:
        self._run = run
        self._context = context
        self._layout = context.layout
        self._cloud_init = CloudInit(context.layout)
        self._scripts = ScriptTracker(self._cloud_init)

    def wait_and_judge(self) -> None:
        run = self._run
        run.machine.hold_shutdowns()
        self._await_its_end()
        begun = self._shutdown_begun()
        if begun:
            self._let_scripts_finish(begun)
        elif self._context.deadline.stopped():
            raise self._still_at_work()
        else:
            self._await_stragglers()
            begun = self._shutdown_begun()
        coming = begun or shutdown.scheduled(self._layout)

        findings = self._judge(begun, coming)
        if begun is Shutdown.REBOOT:
            raise shutdown.going_down()
        failures = failures_among(findings)
        may_be_mended_by_a_boot = all(failure.module in DISK_MODULES for failure in failures)
        if coming is Shutdown.POWER_OFF:
            run.note_power_off()
        account.keep_warnings(run, findings)
        if coming is Shutdown.REBOOT and may_be_mended_by_a_boot:
            self._await_reboot()
        if failures:
            self._explain(failures[0])
            raise error_of(failures)
        if coming is Shutdown.POWER_OFF:  # In a group the verdict is a failure, and this is its evidence.
            self._explain(Finding("", module="scripts_user"))

    def _shutdown_begun(self) -> Shutdown | None:
        """A warm pool with no launch hook stops the instance at once. It starts it again, so that is like a reboot."""
        begun = shutdown.begun(self._layout)
        if begun is not Shutdown.POWER_OFF or reboots.may_power_off(self._records()):
            return begun
        with contextlib.suppress(AgentError):
            target, _ = read_notice(self._context.aws.imds, self._context.deadline.at_most(2), with_spot=False)
            if target == "Warmed:Stopped":
                return Shutdown.REBOOT
        return begun

    def _await_its_end(self) -> None:
        """Wait for cloud-init to end, for a shutdown, or for the deadline."""
        deadline = self._context.deadline
        for polls in itertools.count():
            heed_second_run(self._run)
            if self._cloud_init.has_result() or shutdown.announced(self._layout) or deadline.stopped():
                return
            if polls % POLLS_A_SCAN == 0:
                is_running = self._scripts.find_cloud_init()
                if not is_running and not self._cloud_init.is_at_work():
                    return

            self._scripts.observe()
            if self._scripts.last and self._scripts.is_script_running:
                self._context.progress = f"script {self._scripts.last.path.name}"
            self._context.meanwhile()
            deadline.sleep(POLL_SECONDS)

    def _let_scripts_finish(self, begun: Shutdown) -> None:
        """Anything else that a reboot cuts off is either done again at the next boot, or has asked for that reboot."""
        records = self._records()
        script_modules = records.asked_for.intersection(SCRIPT_MODULES.values())
        semaphores = [semaphore for semaphore in records.semaphores if semaphore.module in script_modules]
        has_begun_its_only_run = any(semaphore.age is Age.THIS_BOOT for semaphore in semaphores)
        is_in_last_stage = any(stage.name == "modules-final" for stage in records.stages)
        if not (has_begun_its_only_run or (begun is Shutdown.POWER_OFF and is_in_last_stage)):
            return
        self._context.progress = "the system is going down, once the scripts have ended"
        wait_deadline = self._context.deadline.at_most(bounds.SCRIPT_IN_SHUTDOWN)
        while not (wait_deadline.stopped() or self._cloud_init.has_result()) and self._scripts.find_cloud_init():
            self._scripts.observe()
            wait_deadline.sleep(POLL_SECONDS)

    def _await_stragglers(self) -> None:
        """What the userdata has set going may take a moment to show itself: a second `run`, or a shutdown."""
        deadline = self._context.deadline
        wait_deadline = deadline.at_most(START_SECONDS)
        while not wait_deadline.stopped() and self._is_run_starting():
            heed_second_run(self._run)
            wait_deadline.sleep(POLL_SECONDS)

        wait_deadline = deadline.at_most(POWER_STATE_SECONDS if self._records().setting("power_state") else 0)
        while not wait_deadline.stopped() and self._cloud_init.processes() and not shutdown.announced(self._layout):
            wait_deadline.sleep(POLL_SECONDS)

        wait_deadline = deadline.at_most(POWER_STATE_SECONDS if self._run.machine.has_units() else 0)
        while not wait_deadline.stopped() and shutdown.is_delayed() and not shutdown.begun(self._layout):
            wait_deadline.sleep(POLL_SECONDS)

    def _is_run_starting(self) -> bool:
        return any("run" in argv for _, argv in commands_named("bootstrap-agent", self._layout.root))

    def _await_reboot(self) -> None:
        """The next boot's scripts count too, and no step may be cut off. If it is called off, the launch goes on."""
        self._context.progress = "waiting for its reboot"
        wait_deadline = self._context.deadline.at_most(shutdown.NEAR_SECONDS + POWER_STATE_SECONDS)
        while not wait_deadline.stopped() and shutdown.scheduled(self._layout) and not shutdown.announced(self._layout):
            wait_deadline.sleep(POLL_SECONDS)
        self._context.deadline.check()
        if shutdown.begun(self._layout):
            raise shutdown.going_down()

    def _judge(self, begun: Shutdown | None, coming: Shutdown | None) -> list[Finding]:
        """What the next boot would need of this one is stored first, as the system may go down at any moment."""
        run = self._run
        records = self._records()
        host = self._host(records, begun, coming)
        if run.record.phase == LAUNCH:
            history = reboots.History.from_json(run.store.private(CLOUD_INIT_HISTORY))
            is_first_boot = run.record.boots == 1
            findings = judge.judge_launch(records, host, history, is_first_boot=is_first_boot)
            lasting_failures = judge.lasting_failures(records, history, is_first_boot=is_first_boot)
            self._store_history(records, host, lasting_failures)
        else:
            findings = judge.judge_later_boot(records, host)
        findings = judge.with_ignored(findings, run.request.ignore)
        return [*findings, *own_failure(run, self._context.aws, self._context.deadline)]

    def _store_history(self, records: Records, host: judge.Host, failures: list[Finding]) -> None:
        if not records.stages:  # cloud-init did nothing in this boot, so what is stored still holds.
            return
        has_ended = judge.has_reached_its_end(records, host)
        script_module = self._scripts.last.module if self._scripts.last else ""
        is_reboot_required = any((self._layout.root / path).exists() for path in _REBOOT_MARKERS)
        unfinished = "" if has_ended else reboots.module_at_work(records, script_module, is_reboot_required)
        history = reboots.history_of(records, failures, has_ended=has_ended, unfinished_module=unfinished)
        sync_disks()  # Otherwise a power cut could keep this record and lose the scripts' work.
        self._run.save_private(CLOUD_INIT_HISTORY, history._asdict())

    def _records(self) -> Records:
        return account.records_for(self._run.record, self._cloud_init)

    def _host(self, records: Records, begun: Shutdown | None, coming: Shutdown | None) -> judge.Host:
        return judge.Host(
            last_script=self._scripts.last.path.name if self._scripts.last else "",
            is_script_running=self._scripts.is_script_running,
            unexecutable_scripts=self._scripts.unexecutable_scripts(),
            was_given_userdata=records.parts == [] and self._was_given_userdata(),
            is_going_down=coming is not None,
            is_powering_off=begun is Shutdown.POWER_OFF,
            disks=read_disks(records.config, self._layout.root),
        )

    def _was_given_userdata(self) -> bool:
        if imds.is_disabled():
            return False
        userdata = self._context.aws.imds.get("user-data", self._context.deadline.at_most(bounds.IMDS))
        return is_meant_to_run(userdata or b"")

    def _still_at_work(self) -> AgentError:
        host = judge.Host(last_script=self._scripts.last.path.name if self._scripts.last else "")
        message = f"cloud-init was still {judge.place_of(self._records(), host)}"
        programs = self._scripts.running_programs()
        if programs:
            message += f"; still running: {', '.join(programs)}"
        self._explain(Finding(message, script=host.last_script))
        return AgentError(
            CODE, message, "a script must end: start a program that stays as a unit, or in the background"
        )

    def _explain(self, failure: Finding) -> None:
        lines = explaining_lines(failure, self._cloud_init, self._scripts.spans, Deadline(JOURNAL_SECONDS))
        self._context.output(lines)


def heed_second_run(run: Run) -> None:
    """Step aside or fail, if a second `run` has asked for that."""
    if not run.machine.lock(CLAIM).holder():
        return
    if run.store.recall(CLAIM) == SecondRunAction.REPLACE.value:
        raise Replaced
    raise AgentError(
        "bad_usage",
        "`bootstrap-agent run` was called a second time, and an instance has one launch",
        "keep one call, with both the flag and the config: bootstrap-agent run --after-cloud-init CONFIG",
    )
