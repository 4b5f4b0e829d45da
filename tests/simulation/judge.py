"""The six invariants, judged from what really happened. Its numbers are the manual's, not the agent's own."""

from collections import Counter

from agent.host.shutdown import Shutdown
from agent.state.run import CLOUD_INIT

from .disk import DAMAGED
from .faults import FREEZES, SIGNALS
from .group import LAUNCH, TERMINATION
from .userdata import ASKS_FOR_POWER_OFF, HARMLESS_ENDINGS, POWERS_OFF

INVARIANTS = {
    1: "One verdict",
    2: "Success is proved",
    3: "Removal is earned",
    4: "Every hook of ours is answered, and all that is owed arrives",
    5: "News comes before removal",
    6: "Nothing runs twice",
}
HEAD_START = 10
HAND_OVER = 60  # a run that no runner takes up is failed after this
STALE = 6  # what was seen this long before a call is sent may have changed since
NEWS = {"stack": "cloudformation", "handle": "handle", "evidence": "s3"}
BAD_DISK = ("read-only disk", "full disk")


class Broken(BaseException):
    """The agent must not catch it."""

    def __init__(self, invariant, words):
        super().__init__(f"invariant {invariant} ({INVARIANTS[invariant]}): {words}")
        self.invariant = invariant


class Story:
    """What really happened in one run."""

    def __init__(self, record):
        self.record, self.verdict, self.is_durable, self.decided_in = record, None, False, 0
        self.decided_at, self.was_proved = 0.0, False
        self.heard, self.began, self.done, self.recorded = {}, Counter(), set(), set()
        self.verdicts = set()  # more than one only within the manual's limits
        self.is_by_hand = False
        self.began_in = 0  # the boot
        self.awaited_in = 0  # the last boot in which it began to wait for cloud-init
        self.was_dropped = False  # its verdict came while it was on its way to a runner
        self.request = None  # the one whose steps were run


class Judge:
    def __init__(self, world):
        self.world, self.kernel, self.setup = world, world.kernel, world.setup
        self.faults, self.group, self.host = world.faults, world.group, world.host
        self.runs = {}  # the latest of each phase
        self.told, self._writers = set(), {}
        self.disturbed_until = -99.0  # by the story itself, as when it reboots
        self._cut_short = None  # the run that answered for the userdata when that powered the host off
        self._first_tries, self._drains = {}, Counter()
        self._failed_checks, self._checked_at = 0, 0.0

    def fail(self, invariant, words):
        raise Broken(invariant, words)

    def stored(self, machine, record, durably):
        self.end_if_unfenced(machine, record.phase)
        story = self.runs.get(record.phase)
        if not story or (record.phase != "launch" and record.started_at != story.record.started_at):
            story = self.runs[record.phase] = Story(record)
            story.began_in = self.host.boots
            self.world.note(machine.process.name, "begins", record.phase)
            self.faults.phase_began(record.phase)
        if story.verdict not in (None, record.state):
            if not self._was_lost(story, record):
                self.fail(1, f"the stored verdict of {record.phase} went from {story.verdict} to {record.state}")
            story.verdict = None
            story.heard.pop("marker", None)
            if not story.is_durable:
                story.heard.clear()
        is_begun = story.record is record or story.record.started_at != record.started_at
        if is_begun and record.state == "running" and machine.process.caller:
            story.is_by_hand = machine.process.caller == "hand"
        story.was_dropped |= story.record.queued and record.state == "failed"
        story.record = record
        if record.state != "running" and not story.verdict:
            story.verdict, story.is_durable, story.decided_in = record.state, False, self.host.boots
            story.decided_at = self.kernel.now
            story.verdicts.add(record.state)
            self.world.note(machine.process.name, "stores", record.phase, record.state, record.reason or "")
            self._judge_verdict(machine, story, durably)
        story.is_durable |= durably and record.state != "running"

    def end_if_unfenced(self, machine, phase):
        """A limit that the manual gives: it has lost its lock, and its last look before the write could not show it."""
        froze = machine.process.writer and self.kernel.now - machine.acting_since > 0.1
        is_blind = froze or self.faults.active.get("no file descriptors")
        if is_blind and self._writers.get(phase, machine.process) is not machine.process and self._lost_lock():
            self.world.end("a process that has lost its lock writes blindly")
            machine.quit()
        self._writers[phase] = machine.process

    def _lost_lock(self):
        return self.faults.struck("locks deleted", "state deleted")

    def _was_lost(self, story, record):
        """The two limits that the manual gives: a verdict that no disk would take, and damage after a success."""
        if not story.is_durable:
            return self.host.boots > story.decided_in or self.faults.struck("state deleted")
        reasons = filter(None, (record.reason, story.record.reason))
        return self.faults.struck("record damaged") and any(reason.code == "state_unreadable" for reason in reasons)

    def _judge_verdict(self, machine, story, durably):
        record = story.record
        self._require_no_command(record)
        if record.state == "failed":
            self._judge_failure(story)
        elif record.phase in ("launch", "on_service") and not story.was_proved:
            story.was_proved = True  # a guard may later put it back from memory, in place of a damaged one
            if not durably:
                self.fail(2, "a success is not on the disk")
            if record.phase == "launch":
                self._require_done(story, self.setup.steps["steps"])
                self._require_userdata_obeyed(story)
            self._require_cloud_init_passed(story)
            if (stopped := machine.process.stopped_at) is not None and stopped < machine.acting_since:
                self.fail(2, "a run that was told to stop succeeded")
            if self._has_shown("Terminated"):
                self.fail(2, "a run succeeded while IMDS showed that the instance is being terminated")

    def _judge_failure(self, story):
        """A failed launch removes the instance, so it needs a cause."""
        setup, phase = self.setup, story.record.phase
        steps = setup.serving + (setup.steps["steps"] if phase == "launch" else [])
        has_cause = setup.is_invalid or any(step.fails for step in steps) or self.faults.spans or self.group.is_leaving
        has_cause = has_cause or self._userdata_is_at_fault()
        was_disturbed = self._was_taken_down(story) or self.world.is_sick or self.world.spot
        if phase in ("launch", "on_service") and not (has_cause or was_disturbed):
            self.fail(3, f"{phase} failed with nothing wrong: {story.record.reason}")

    def _was_taken_down(self, story):
        if not self.setup.userdata.is_awaited:
            return story.record.boots > 1
        was_pool_shown = self.group.shown == "Warmed:Stopped" and self.group.shown_since < self.host.shutdown_at
        is_plainly_pooled = was_pool_shown and not self.setup.userdata.may_power_off
        if self.host.shutdown and self.world.stays_off and not is_plainly_pooled:
            return True  # a limit that the manual gives: a stop is taken for the userdata's own power-off
        boots = self.host.boots if story.record.phase == "launch" else story.record.boots
        return boots > 1 + self.world.cloud_init.reboots  # the userdata's own are no reason to fail

    def _userdata_is_at_fault(self):
        userdata = self.setup.userdata
        if userdata.contradicts_itself:
            return True
        harmless = HARMLESS_ENDINGS
        if not (self.setup.has_group or self.setup.steps["steps"] or self.setup.serving):  # a batch job
            harmless += (POWERS_OFF, ASKS_FOR_POWER_OFF)
        return userdata.is_awaited and any(ending not in harmless for ending in self.world.cloud_init.endings)

    def _answers_for_userdata(self):
        return self.setup.userdata.is_awaited and not self.runs["launch"].is_by_hand

    def _require_cloud_init_passed(self, story):
        cloud_init = self.world.cloud_init
        if not self._answers_for_userdata():
            return
        if cloud_init.passed_in < story.began_in:
            self.fail(2, f"{story.record.phase} succeeded, though cloud-init has not ended well")
        powers_off = cloud_init.asked_for is Shutdown.POWER_OFF and story.awaited_in == self.host.boots
        if powers_off and self.setup.has_group:
            self.fail(2, "success in a group, though the userdata powers the host off")

    def power_is_going(self):
        if "launch" in self.runs and self._answers_for_userdata():
            story = self.runs[self._services()[-1]]
            if self.host.boots in (story.began_in, story.awaited_in):
                self._cut_short = story

    def power_went(self):
        """The userdata has powered the host off. No later boot can make up for what was not sent."""
        story = self._cut_short
        if not story or self.faults.spans or self.group.is_leaving:
            return
        if not story.verdict:
            self.fail(4, f"the power went, and {story.record.phase} has no verdict")
        listening = self.setup.listening
        is_stack_hidden = story.verdict == "succeeded" and story.decided_at < self.setup.tag_lag  # a limit, too
        is_waiting = {
            "stack": self.setup.has_stack and "stack" not in self.told and not is_stack_hidden,
            "handle": listening.wait_handle and "handle" not in self.told,
            "evidence": listening.evidence and story.verdict == "failed" and "evidence" not in story.heard,
            "hook": LAUNCH in self.group.open and not self._excuses(LAUNCH),
        }
        for listener, is_owed in is_waiting.items():
            if is_owed:
                self.fail(4, f"the power went before the {listener} was told")

    def _require_userdata_obeyed(self, story):
        userdata = self.setup.userdata
        if story.is_by_hand:
            return
        if userdata.contradicts_itself:
            self.fail(2, "success, though one of the userdata's two calls was not carried out")
        for call in userdata.calls if userdata.is_awaited else userdata.calls[:1]:
            if call.config not in ("", story.request.source):
                self.fail(2, f"success, though the userdata's {call.config} never ran")
            if call.flags.wait_handle and not story.record.signal("wait_handle"):
                self.fail(4, "the wait handle that the userdata named is not to be told")

    def _require_no_command(self, record):
        command = self.host.commands.get(record.phase)
        if not command or command.run_started_at != record.started_at:
            return
        if not command.runner.alive and self.host.clock.now() < command.ends_at:
            self.fail(6, f"{record.phase} has its verdict, and its dead runner's command is still running")

    def _require_done(self, story, steps):
        if undone := [step.name for step in steps if step.name not in story.done]:
            self.fail(2, f"success, though {undone[0]} has not ended well")

    def _has_shown(self, word):
        """Whether IMDS has said so for long enough, and could be asked all along."""
        now = self.kernel.now
        could_ask = not self.faults.struck("IMDS is down", *FREEZES, since=now - 3 * STALE)
        is_old = now - max(self.group.shown_since, self.disturbed_until) > STALE
        return word in self.group.shown and is_old and could_ask

    def heard(self, machine, listener, is_success):
        phase = machine.process.phase
        story = self.runs[phase]
        self.world.note(machine.process.name, "tells the", listener, "success" if is_success else "failure")
        self.told.add(listener)
        if story.verdict != ("succeeded" if is_success else "failed"):
            self.fail(1, f"the {listener} heard a verdict that is not the stored one, {story.verdict}")
        if story.heard.get(listener, is_success) != is_success:
            self.fail(1, f"the {listener} heard both verdicts")
        story.heard[listener] = is_success
        if not is_success or listener == "marker":
            return
        if self._has_shown("Terminated"):
            self.fail(2, f"the {listener} heard success while IMDS showed that the instance is being terminated")
        if listener != "hook" or self.group.state == "Pending:Wait":
            self._require_done(story, self.setup.serving)
            if self._is_bound_for_pool():
                self.fail(2, f"the {listener} heard success from an instance that is bound for the pool")

    def _is_bound_for_pool(self):
        is_pool = self.group.target.startswith("Warmed:")
        return is_pool and (not self.group.services or self._has_shown("Warmed:"))

    def returned(self, record):
        """A `run` exits with this record's state."""
        if record.state != "running" and record.state not in self.runs["launch"].verdicts:
            self.fail(1, f"a `run` said {record.state}, which was never stored")

    def planned(self, run):
        self.runs[run.record.phase].request = run.request

    def step_began(self, run, step):
        story = self.runs[run.record.phase]
        self.world.note("step", step.name)
        story.began[step.name] += 1
        if step.kind == CLOUD_INIT:
            story.awaited_in = self.host.boots
        if not self.faults.struck(*BAD_DISK, "state deleted"):  # else the journal could not say what has run
            if step.name in story.recorded:
                self.fail(6, f"{step.name} had finished, and ran again")
            if not step.repeatable and story.began[step.name] > 1 + step.retries:
                self.fail(6, f"{step.name} ran more often than its retries allow")
        if self.setup.serving[:1] == [step] and self._is_bound_for_pool():
            self.fail(2, "on_service ran on an instance that is bound for the pool")
        if run.record.phase in ("on_terminate", "on_service") and sum(story.began.values()) == 1:
            self._judge_first_step(run.record.phase)

    def _judge_first_step(self, phase):
        """Drains and entries into service take turns, and there are no more of either than the group caused."""
        self._drains[phase] += 1
        allowed = max(1, self.group.services) + self.world.spot_starts
        if self._drains[phase] > allowed and not self.faults.struck(*BAD_DISK, "state deleted"):
            self.fail(6, f"{phase} ran twice for one time in service")

    def step_ended_well(self, run, step):
        self.runs[run.record.phase].done.add(step.name)

    def step_recorded(self, run, step):
        self.runs[run.record.phase].recorded.add(step.name)

    def checked(self, is_up):
        self._failed_checks, self._checked_at = 0 if is_up else self._failed_checks + 1, self.kernel.now

    def tried(self, machine, service):
        self._first_tries.setdefault((machine.process.pid, service), self.kernel.now)

    def removal(self, machine, how):
        phase = machine.process.phase
        story = self.runs[phase]
        self.world.note(machine.process.name, "sends", how)
        if phase == "health":
            self._judge_health_report()
        elif TERMINATION not in how:
            if phase not in ("launch", "on_service") or story.verdict != "failed":
                self.fail(3, f"{how} came from {phase}, which is {story.verdict}")
            if self.setup.listening.on_failure == "keep" and story.record.planned and not self._lost_request():
                self.fail(3, f"{how}, though on_failure is keep")
            if story.is_by_hand and LAUNCH not in how:  # an open launch hook shows that the host is not live
                self.fail(3, f"{how} came from a run by hand")
            if any(story.heard.values()):
                self.fail(3, f"{how} after {phase} had told of its success")
        has_stack = self._stack_is_found(machine)
        for signal in story.record.signals if story.verdict == "failed" else ():
            listener = {"cloudformation": "stack", "wait_handle": "handle"}.get(signal.target, signal.target)
            if listener in NEWS and listener not in story.heard and (listener != "stack" or has_stack):
                self._judge_missing_news(machine, listener, how)

    def _lost_request(self):
        return self.faults.struck(*BAD_DISK, "state deleted")

    def _stack_is_found(self, machine):
        now = self.kernel.now
        is_hidden = now < self.setup.tag_lag + STALE or self.faults.struck(
            "IMDS is down", "ec2 denies", "outage", *FREEZES, since=now - 30
        )
        was_asleep = self.host.woken_at > machine.trying_since  # in the midst of this very try
        return self.setup.has_stack and not (is_hidden or was_asleep)

    def _judge_missing_news(self, machine, listener, how):
        first_try = self._first_tries.get((machine.process.pid, NEWS[listener]))
        if first_try is None and self.faults.struck("IMDS is down"):
            return
        if first_try is None or self.kernel.now - first_try < HEAD_START - STALE * self.faults.struck("IMDS is down"):
            self.fail(5, f"{how} came before the {listener} was told, or had had its head start")

    def _judge_health_report(self):
        now = self.kernel.now
        if self.faults.struck(*FREEZES, since=now - STALE) or now < self.disturbed_until:
            return  # no program can look and act in one instant
        needed = self.setup.health["failures"] + 1  # and it fails once more, just then
        if self._failed_checks < needed or now - self._checked_at > STALE:
            self.fail(3, f"Unhealthy after {self._failed_checks} failed checks, {now - self._checked_at:.0f} s ago")
        in_service = self.group.state in ("InService", "Pending:Proceed")
        if not in_service and now - self.group.since > STALE and not self.faults.struck("autoscaling denies"):
            self.fail(3, f"Unhealthy while the instance is {self.group.state}")
        if self._has_shown("Standby") or self._has_shown("Warmed:"):
            self.fail(3, f"Unhealthy while IMDS shows {self.group.shown}")

    def timed_out(self, hook):
        self.world.note("timed out", hook)
        since = self.kernel.now - self.setup.hook_timeout - 30
        others = self._services() if hook == TERMINATION and not self.group.is_leaving else []
        others = ["on_terminate"] if hook == LAUNCH and "on_terminate" in self.runs else others
        if any(not self.runs[phase].verdict or self.runs[phase].decided_at > self.group.opened_at for phase in others):
            return  # it opened while a run for the other kind of hook was still at work
        if hook == TERMINATION and any(story.record.powers_off for story in self.runs.values()):
            return  # no drain can run on a host that is going down
        is_dropped = any(story.was_dropped or story.record.queued for story in self.runs.values())
        if is_dropped and self.faults.struck(*SIGNALS, since=since - HAND_OVER):
            return  # a limit that the manual gives
        if not (self.faults.struck(since=since) or self.disturbed_until > since or self._excuses(hook)):
            self.fail(4, f"{hook} timed out, with no fault to blame")

    def was_not_removed(self):
        """After a reboot, and after a Spot stop, checks may not count."""
        is_checked = self.host.boots == 1 and not self.world.spot_starts and not self.faults.struck("state deleted")
        if is_checked and not self._excuses("") and all(self.runs[p].verdict == "succeeded" for p in self._services()):
            self.fail(4, "a check that kept failing was never reported")

    def _services(self):
        return [phase for phase in ("launch", "on_service") if phase in self.runs]

    def _excuses(self, hook):
        """The limits that the manual gives."""
        if self.world.disk.record("launch") in (None, DAMAGED) or not self.host.has_guarded:
            return True  # the agent has no trace of the run, or died before it could start a guard
        if hook and self.host.boots > 1 and self.faults.struck(*BAD_DISK) and not self._stored_a_watch():
            return True  # the need for a watcher was only in memory
        if not self.runs["launch"].record.signal("lifecycle") and self.runs["launch"].verdict:
            return hook != TERMINATION  # the record of a success was damaged, so AWS is told nothing more
        if hook != LAUNCH:
            return False
        if self.setup.listening.on_failure == "keep":
            return any(self.runs[phase].verdict == "failed" for phase in self._services())
        return self.runs["launch"].verdict == "failed" and self.group.openings > 1

    def _stored_a_watch(self):
        files = self.world.disk.durable.get("launch")
        return files and files.request and files.request.watch.needed

    def is_quiet(self):
        return self.kernel.now >= self.faults.over_at and self.host.state == "on" and not self.what_is_owed()

    def what_is_owed(self):
        group, launch = self.group, self.runs.get("launch")
        if not launch or self._excuses(""):
            return ""
        if owed := [hook for hook in group.open if hook in (LAUNCH, TERMINATION) and not self._excuses(hook)]:
            return f"{owed[0]} is still open"
        for phase in self.runs:
            record = self.world.disk.record(phase)
            is_superseded = phase == "on_boot" and record and record.boot != str(self.host.boots)
            if record not in (None, DAMAGED) and record.state == "running" and not is_superseded:
                return f"{phase} has no verdict"
        if group.is_leaving or not group.is_steady:
            return "" if any(self._excuses(hook) for hook in group.open) else f"the instance is still {group.state}"
        story = self.runs[self._services()[-1]]
        is_unwatched_return = group.services > 1 and not self._stored_a_watch()  # a limit that the manual gives
        if self.setup.has_stack and "stack" not in self.told and not is_unwatched_return:
            return "the stack has not been told"
        if self.world.disk.marker != (story.verdict != "succeeded") and not self.faults.struck("record damaged"):
            return f"the marker holds {self.world.disk.marker}"
        return ""
