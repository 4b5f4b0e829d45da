"""The invariants, judged from what really happened. Its numbers are the manual's, not the agent's own."""

from collections import Counter

from agent.host.shutdown import Shutdown
from agent.state.run import CLOUD_INIT

from .balancer import HEALTHY
from .disk import DAMAGED
from .faults import FREEZES, KINDS, SIGNALS
from .group import LAUNCH, TERMINATION
from .peers import OWN_ID
from .userdata import ASKS_FOR_POWER_OFF, HARMLESS_ENDINGS, POWERS_OFF

INVARIANTS = {
    1: "One verdict",
    2: "Success is proved",
    3: "Removal needs a failure",
    4: "The agent answers its lifecycle hooks, and all that is owed arrives",
    5: "A failure is reported before removal",
    6: "Nothing runs twice",
    7: "Health removes no more than its share",
}
HEAD_START = 10
HOOK_OVERDUE = 60  # A drain waits this long past the deregistration delay.
HAND_OVER = 60  # A run that no runner takes up is failed after this.
STALE = 6  # What was seen this long before a call is sent may have changed since.
NEWS = {"stack": "cloudformation", "handle": "handle", "evidence": "s3"}
LISTENER_OF_TARGET = {"cloudformation": "stack", "wait_handle": "handle"}
BAD_DISK = ("read-only disk", "full disk")


class Broken(BaseException):
    """The agent must not catch it."""

    def __init__(self, invariant, message):
        super().__init__(f"invariant {invariant} ({INVARIANTS[invariant]}): {message}")
        self.invariant = invariant


class Story:
    """What really happened in one run."""

    def __init__(self, record):
        self.record = record
        self.verdict = None
        self.is_durable = False
        self.decided_in = 0
        self.decided_at = 0.0
        self.was_proved = False
        self.heard = {}
        self.began = Counter()
        self.done = set()
        self.recorded = set()
        self.verdicts = set()  # There is more than one only within the manual's limits.
        self.is_by_hand = False
        self.began_at = 0.0
        self.began_at = 0.0
        self.began_in = 0  # This is the number of the boot.
        self.awaited_in = 0  # This is the last boot in which it began to wait for cloud-init.
        self.was_dropped = False  # Its verdict came while it was on its way to a runner.
        # These are of the run that began just before this one, as it stood then.
        self.previous_phase = ""
        self.previous_verdict = None
        self.request = None  # This is the request whose steps were run.


class Judge:
    def __init__(self, world):
        self.world = world
        self.kernel = world.kernel
        self.setup = world.setup
        self.faults = world.faults
        self.group = world.group
        self.host = world.host
        self.runs = {}  # This holds the latest run of each phase.
        self.told = set()
        self._stack_heard = {}
        self._writers = {}
        self.disturbed_until = -99.0  # The story itself disturbs the host, as when it reboots.
        self._cut_short = None  # This run answered for the userdata when that powered the host off.
        self._first_tries = {}
        self._drains = Counter()
        self._failed_checks = 0
        self._checked_at = 0.0
        self._is_share_unknown = False

    def fail(self, invariant, message):
        raise Broken(invariant, message)

    def stored(self, machine, record, durably):
        self.end_if_unfenced(machine, record.phase)
        story = self._story_of(machine, record)
        if story.verdict not in (None, record.state):
            self._forget_lost_verdict(story, record)

        is_running = record.state == "running"
        is_begun = story.record is record or story.record.started_at != record.started_at
        if is_begun and is_running and machine.process.caller:
            story.is_by_hand = machine.process.caller == "hand"
        if story.record.queued and record.state == "failed":
            story.was_dropped = True
        story.record = record
        if is_running:
            return

        if not story.verdict:
            story.verdict = record.state
            story.is_durable = False
            story.decided_in = self.host.boots
            story.decided_at = self.kernel.now
            story.verdicts.add(record.state)
            self.world.note(machine.process.name, "stores", record.phase, record.state, record.reason or "")
            self._judge_verdict(machine, story, durably)
        story.is_durable |= durably

    def _story_of(self, machine, record):
        """There is only one launch. Any other phase begins a new story each time that it runs."""
        story = self.runs.get(record.phase)
        if story and (record.phase == "launch" or record.started_at == story.record.started_at):
            return story

        story = Story(record)
        story.began_at = self.kernel.now
        story.began_in = self.host.boots
        story.began_at = self.kernel.now
        if self.runs:
            previous = max(self.runs.values(), key=lambda earlier: earlier.record.started_at)
            story.previous_phase = previous.record.phase
            story.previous_verdict = previous.verdict
        self.runs[record.phase] = story
        self.world.note(machine.process.name, "begins", record.phase)
        self.faults.phase_began(record.phase)
        return story

    def _forget_lost_verdict(self, story, record):
        if not self._was_lost(story, record):
            self.fail(1, f"the stored verdict of {record.phase} went from {story.verdict} to {record.state}")
        story.verdict = None
        story.heard.pop("marker", None)
        if not story.is_durable:
            story.heard.clear()

    def end_if_unfenced(self, machine, phase):
        """A limit that the manual gives: it has lost its lock, and its last look before the write could not show it."""
        froze = machine.process.writer and self.kernel.now - machine.acting_since > 0.1
        is_blind = froze or self.faults.active.get("no file descriptors")
        another_wrote_last = self._writers.get(phase, machine.process) is not machine.process
        if is_blind and another_wrote_last and self._lost_lock():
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
            story.was_proved = True  # A guard may later put it back from memory, in place of a damaged one.
            if not durably:
                self.fail(2, "a success is not on the disk")
            if record.phase == "launch":
                self._require_done(story, self.setup.steps["steps"])
                self._require_userdata_obeyed(story)
            elif self._follows_failed_on_boot(story) and not self.faults.struck(*BAD_DISK, "state deleted"):
                self.fail(2, "on_service succeeded, though on_boot had failed on the way into service")
            self._require_cloud_init_passed(story)
            stopped_at = machine.process.stopped_at
            if stopped_at is not None and stopped_at < machine.acting_since:
                self.fail(2, "a run that was told to stop succeeded")
            if self._has_shown("Terminated"):
                self.fail(2, "a run succeeded while IMDS showed that the instance is being terminated")

    def _judge_failure(self, story):
        """A failed launch removes the instance, so it needs a cause."""
        phase = story.record.phase
        if phase == "register":
            self._judge_failed_registration(story)
        if phase not in ("launch", "on_service"):
            return

        steps = list(self.setup.serving)
        if phase == "launch":
            steps += self.setup.steps["steps"]
        is_config_at_fault = self.setup.is_invalid or any(step.fails for step in steps)
        if is_config_at_fault or self._userdata_is_at_fault():
            return
        if self.faults.spans or self.group.is_leaving or self._follows_failed_on_boot(story):
            return
        if self._was_taken_down(story) or self.world.is_sick or self.world.spot:
            return
        self.fail(3, f"{phase} failed with nothing wrong: {story.record.reason}")

    def _follows_failed_on_boot(self, story):
        return story.previous_phase == "on_boot" and story.previous_verdict == "failed"

    def _judge_failed_registration(self, story):
        """Its FAILURE rolls a stack back, so that needs a cause too."""
        is_undisturbed = not self.faults.spans and self.disturbed_until < self.kernel.now - 30
        if is_undisturbed and self.group.balancer.has_long_been_healthy():
            self.fail(3, f"register failed with nothing wrong: {story.record.reason}")

    def _was_taken_down(self, story):
        if not self.setup.userdata.is_awaited:
            return story.record.boots > 1
        was_pool_shown = self.group.shown == "Warmed:Stopped" and self.group.shown_since < self.host.shutdown_at
        is_plainly_pooled = was_pool_shown and not self.setup.userdata.may_power_off
        if self.host.shutdown and self.world.stays_off and not is_plainly_pooled:
            return True  # The manual gives this limit: a stop is taken for the userdata's own power-off.
        boots = self.host.boots if story.record.phase == "launch" else story.record.boots
        return boots > 1 + self.world.cloud_init.reboots  # The userdata's own reboots are no reason to fail.

    def _userdata_is_at_fault(self):
        userdata = self.setup.userdata
        if userdata.contradicts_itself:
            return True
        harmless = HARMLESS_ENDINGS
        if not (self.setup.has_group or self.setup.steps["steps"] or self.setup.serving):  # It is a batch job.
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
        # The manual gives this limit too.
        is_stack_hidden = story.verdict == "succeeded" and story.decided_at < self.setup.tag_lag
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
        calls = userdata.calls if userdata.is_awaited else userdata.calls[:1]
        for call in calls:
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

    def _has_shown(self, state):
        """Tell whether IMDS has said so for long enough, and could be asked all along."""
        now = self.kernel.now
        could_ask = not self.faults.struck("IMDS is down", *FREEZES, since=now - 3 * STALE)
        is_old = now - max(self.group.shown_since, self.disturbed_until) > STALE
        return state in self.group.shown and is_old and could_ask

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
        if listener in ("stack", "handle"):
            self._judge_stack_signal(story, listener, is_success)
        if not is_success or listener == "marker":
            return
        if self._has_shown("Terminated"):
            self.fail(2, f"the {listener} heard success while IMDS showed that the instance is being terminated")
        if listener != "hook" or self.group.state == "Pending:Wait":
            if phase != "register":
                self._require_done(story, self.setup.serving)
            if self._is_bound_for_pool():
                self.fail(2, f"the {listener} heard success from an instance that is bound for the pool")

    def _judge_stack_signal(self, story, listener, is_success):
        """A launch and its `register` speak for the same entry into service, so only one of them may be heard."""
        earlier = self._stack_heard.setdefault((listener, story.record.number), is_success)
        if earlier != is_success and self.setup.balancing and not self._lost_request():
            self.fail(1, f"the {listener} heard both verdicts of one entry into service")

        since = story.began_at if story.record.phase == "register" else story.decided_at
        why_early = self.group.balancer.why_success_is_early(since)
        if is_success and why_early:
            self.fail(2, f"the {listener} heard success, though {why_early}")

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
        if not self.faults.struck(*BAD_DISK, "state deleted"):  # After those, the journal cannot say what has run.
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
        if phase == "on_terminate":
            self._require_turn_to_drain()

    def _require_turn_to_drain(self):
        """Only a fault lets a drain begin while a balancer may be sending requests."""
        group = self.group
        since = min(group.since, self.runs["on_terminate"].began_at) - STALE
        if self.faults.struck(since=since) or self.disturbed_until > since or not self._knows_of_drain():
            return

        if not self.world.spot:
            delay = self.setup.balancing.delay if self.setup.balancing else 0
            is_overdue = self.kernel.now - group.since > delay + HOOK_OVERDUE
            if group.is_deregistering and TERMINATION in self.setup.hooks and not is_overdue:
                self.fail(4, "the drain began before its hook had opened")
            return
        must_leave = self.world.spot_action == "terminate" and group.balancer.has_others_to_serve()
        is_for_notice = self.runs["on_terminate"].record.termination["cause"] == "spot"
        if must_leave and is_for_notice and group.balancer.health() == HEALTHY:
            self.fail(4, "a Spot drain began with the instance still in its balancer")

    def _knows_of_drain(self):
        """A launch that never got as far as its steps has started nothing that a drain would have to protect."""
        return self.runs["launch"].request is not None

    def released(self, machine, result):
        """The termination hook gets its answer."""
        drain = self.runs.get("on_terminate")
        has_failed = drain is not None and drain.verdict == "failed"
        could_not_ask = self.faults.struck("outage", *(kind for kind in KINDS if kind.startswith("autoscaling")))
        if result == "ABANDON":
            if not has_failed:
                self.fail(3, "the termination hook was abandoned, though no drain had failed")
            if not self.setup.retains and not could_not_ask and not self.faults.struck(*FREEZES):
                self.fail(3, "the termination hook was abandoned, though the group retains nothing")
            return

        is_own_answer = machine.process.phase == "on_terminate" and has_failed and bool(drain.began)
        was_abandoned = self.runs["launch"].heard.get("hook") is False
        must_retain = is_own_answer and self.setup.retains and self._knows_of_drain() and not was_abandoned
        if must_retain and not could_not_ask and not self._lost_request():
            self.fail(4, "a drain failed, and the instance was not retained")

    def step_ended_well(self, run, step):
        self.runs[run.record.phase].done.add(step.name)

    def step_recorded(self, run, step):
        self.runs[run.record.phase].recorded.add(step.name)

    def checked(self, is_up):
        self._checked_at = self.kernel.now
        if is_up:
            self._failed_checks = 0
        else:
            self._failed_checks += 1

    def tried(self, machine, service):
        self._first_tries.setdefault((machine.process.pid, service), self.kernel.now)

    def removal(self, machine, how):
        phase = machine.process.phase
        story = self.runs[phase]
        self.world.note(machine.process.name, "sends", how)
        if phase == "health":
            self._judge_health_report()
        elif TERMINATION not in how:
            self._require_removal_earned(phase, story, how)
        if story.verdict == "failed":
            self._require_news_first(machine, story, how)

    def _require_removal_earned(self, phase, story, how):
        if phase not in ("launch", "on_service") or story.verdict != "failed":
            self.fail(3, f"{how} came from {phase}, which is {story.verdict}")
        if self.setup.listening.on_failure == "keep" and story.record.planned and not self._lost_request():
            self.fail(3, f"{how}, though on_failure is keep")
        # An open launch hook shows that the host is not live, so a run by hand may abandon that.
        if story.is_by_hand and LAUNCH not in how:
            self.fail(3, f"{how} came from a run by hand")
        if any(story.heard.values()):
            self.fail(3, f"{how} after {phase} had told of its success")

    def _require_news_first(self, machine, story, how):
        for signal in story.record.signals:
            listener = LISTENER_OF_TARGET.get(signal.target, signal.target)
            if listener not in NEWS or listener in story.heard:
                continue
            if listener == "stack" and not self._stack_is_found(machine):
                continue
            self._judge_missing_news(machine, listener, how)

    def _lost_request(self):
        return self.faults.struck(*BAD_DISK, "state deleted")

    def _stack_is_found(self, machine):
        now = self.kernel.now
        are_tags_late = now < self.setup.tag_lag + STALE
        could_not_ask = self.faults.struck("IMDS is down", "ec2 denies", "outage", *FREEZES, since=now - 30)
        was_asleep = self.host.woken_at > machine.trying_since  # It hibernated in the midst of this very try.
        return self.setup.has_stack and not (are_tags_late or could_not_ask or was_asleep)

    def _judge_missing_news(self, machine, listener, how):
        first_try = self._first_tries.get((machine.process.pid, NEWS[listener]))
        if first_try is None and self.faults.struck("IMDS is down"):
            return

        head_start = HEAD_START
        if self.faults.struck("IMDS is down"):
            head_start -= STALE
        if first_try is None or self.kernel.now - first_try < head_start:
            self.fail(5, f"{how} came before the {listener} was told, or had had its head start")

    def _judge_health_report(self):
        now = self.kernel.now
        if self.faults.struck(*FREEZES, since=now - STALE) or now < self.disturbed_until:
            return  # No program can look and act in one instant.
        needed = self.setup.health["failures"] + 1  # The check must fail once more, just before the report.
        if self._failed_checks < needed or now - self._checked_at > STALE:
            self.fail(3, f"Unhealthy after {self._failed_checks} failed checks, {now - self._checked_at:.0f} s ago")
        in_service = self.group.state in ("InService", "Pending:Proceed")
        if not in_service and now - self.group.since > STALE and not self.faults.struck("autoscaling denies"):
            self.fail(3, f"Unhealthy while the instance is {self.group.state}")
        if self._has_shown("Standby") or self._has_shown("Warmed:"):
            self.fail(3, f"Unhealthy while IMDS shows {self.group.shown}")

    def marked(self, instance_id, missing, desired_capacity):
        """A health check has marked this instance or a peer, while the group lacked that much capacity."""
        if self._may_have_marked_blindly(instance_id):
            self._is_share_unknown = True
        if missing and missing >= desired_capacity / 3 and not self._is_share_unknown:
            self.fail(7, f"{instance_id} was marked while {missing} of {desired_capacity} were missing already")

    def _may_have_marked_blindly(self, instance_id):
        """The two limits that the manual gives: a role that may not see the group, and a freeze in mid-call."""
        if instance_id != OWN_ID:
            return False
        return self.faults.struck("autoscaling denies", *FREEZES, since=self.kernel.now - STALE)

    def timed_out(self, hook):
        self.world.note("timed out", hook)
        if self._opened_during_other_run(hook):
            return
        is_powering_off = self.host.shutdown and self.world.cloud_init.asked_for is Shutdown.POWER_OFF
        has_noted_power_off = any(story.record.powers_off for story in self.runs.values())
        if hook == TERMINATION and (is_powering_off or has_noted_power_off):
            return  # No drain can run on a host that is going down.

        since = self.kernel.now - self.setup.hook_timeout - 30
        is_dropped = any(story.was_dropped or story.record.queued for story in self.runs.values())
        if is_dropped and self.faults.struck(*SIGNALS, since=since - HAND_OVER):
            return  # The manual gives this limit.

        was_disturbed = self.faults.struck(since=since) or self.disturbed_until > since
        if not was_disturbed and not self._excuses(hook):
            self.fail(4, f"{hook} timed out, with no fault to blame")

    def _opened_during_other_run(self, hook):
        """Tell whether the hook opened while a run for the other kind of hook was still at work."""
        if hook == TERMINATION and not self.group.is_leaving:
            phases = self._services()
        elif hook == LAUNCH and "on_terminate" in self.runs:
            phases = ["on_terminate"]
        else:
            return False
        stories = [self.runs[phase] for phase in phases]
        return any(not story.verdict or story.decided_at > self.group.opened_at for story in stories)

    def was_not_removed(self):
        is_checked = not self.faults.struck("state deleted")
        if not is_checked or self._excuses(""):
            return
        if all(self.runs[phase].verdict == "succeeded" for phase in self._services()):
            self.fail(4, "a check that kept failing was never reported")

    def _services(self):
        return [phase for phase in ("launch", "on_service") if phase in self.runs]

    def _excuses(self, hook):
        """Tell whether a limit that the manual gives excuses the agent, for this hook or, with "", for everything."""
        if self.world.disk.record("launch") in (None, DAMAGED) or not self.host.has_guarded:
            return True  # The agent has no trace of the run, or died before it could start a guard.
        has_lost_runtime = self.host.boots > 1 or self.faults.struck("state deleted")
        if hook and has_lost_runtime and self.faults.struck(*BAD_DISK) and not self._stored_a_watch():
            return True  # The disk refused the need for a watcher, so that was only under /run.
        if not self.runs["launch"].record.signal("lifecycle") and self.runs["launch"].verdict:
            return hook != TERMINATION  # The record of a success was damaged, so AWS is told nothing more.
        if hook != LAUNCH:
            return False
        if self.setup.listening.on_failure == "keep":
            return any(self.runs[phase].verdict == "failed" for phase in self._services())
        return self.runs["launch"].verdict == "failed" and self.group.openings > 1

    def _is_drained_for_spot(self, service):
        drain = self.runs.get("on_terminate")
        if not drain or drain.record.started_at < service.record.started_at:
            return False
        has_launched = self.runs["launch"].verdict == "succeeded"
        has_lost_state = self.faults.struck(*BAD_DISK, "state deleted", "record damaged")
        if not self.world.spot and (has_lost_state or not has_launched):
            return False
        return drain.record.termination["cause"] == "spot"

    def _stored_a_watch(self):
        files = self.world.disk.durable.get("launch")
        return files and files.request and files.request.watch.needed

    def is_quiet(self):
        return self.kernel.now >= self.faults.over_at and self.host.state == "on" and not self.what_is_owed()

    def what_is_owed(self):
        """Describe something that the agent has yet to do, or return ""."""
        group = self.group
        if "launch" not in self.runs or self._excuses(""):
            return ""

        for hook in group.open:
            if hook in (LAUNCH, TERMINATION) and not self._excuses(hook):
                return f"{hook} is still open"

        for phase in self.runs:
            record = self.world.disk.record(phase)
            if record in (None, DAMAGED):
                continue
            is_superseded = phase == "on_boot" and record.boot != str(self.host.boots)
            if record.state == "running" and not is_superseded:
                return f"{phase} has no verdict"

        if group.is_leaving or not group.is_steady:
            if any(self._excuses(hook) for hook in group.open):
                return ""
            return f"the instance is still {group.state}"

        # The manual gives this limit.
        is_unwatched_return = group.services > 1 and not self._stored_a_watch()
        if self.setup.has_stack and "stack" not in self.told and not is_unwatched_return:
            return "the stack has not been told"

        story = self.runs[self._services()[-1]]
        if self._is_drained_for_spot(story):
            return "" if self.world.spot else "on_service has not run since the Spot instance came back"

        expected_marker = 0 if story.verdict == "succeeded" else 1
        if self.world.disk.marker != expected_marker and not self.faults.struck("record damaged"):
            return f"the marker holds {self.world.disk.marker}"
        return ""
