"""Stands in for the step that awaits cloud-init, turn for turn. It is told what the shipped step has to work out."""

from agent.errors import AgentError
from agent.host.shutdown import NEAR_SECONDS, Shutdown, going_down
from agent.promise import bounds
from agent.promise.second_run import CLAIM
from agent.steps.cloud_init import heed_second_run
from agent.userdata.findings import CODE


def await_cloud_init(run, deadline):
    host = run.machine.host
    cloud_init = host.world.cloud_init
    run.machine.hold_shutdowns()
    try:
        _await_its_end(run, deadline)
    except AgentError:
        # The shipped step then stores no history, so a next boot takes a script that runs only once for cut off.
        cloud_init.is_end_unseen = not host.world.setup.userdata.runs_at_every_boot
        raise
    begun = _shutdown_begun(host)
    if begun:
        _let_script_finish(run, deadline, begun)
    else:
        deadline.check()
    coming = begun or cloud_init.asked_for

    if begun is Shutdown.REBOOT:
        raise going_down()
    if coming is Shutdown.POWER_OFF:
        run.note_power_off()
    if cloud_init.has_failed or cloud_init.is_end_unseen or not cloud_init.has_finished:
        raise AgentError(CODE, "the userdata failed")
    has_lost_its_reboot = coming is Shutdown.POWER_OFF and cloud_init.asked_for is Shutdown.REBOOT
    if has_lost_its_reboot and not host.world.setup.userdata.may_power_off:
        raise AgentError(CODE, "the host was stopped before its reboot")
    if coming is Shutdown.REBOOT:
        run.clock.wait(
            lambda: host.is_shutdown_announced or deadline.stopped(), min(NEAR_SECONDS, deadline.remaining())
        )
        deadline.check()
        raise going_down()


def _shutdown_begun(host):
    world = host.world
    is_stopped_by_pool = world.group.shown == "Warmed:Stopped" and not world.setup.userdata.may_power_off
    if host.shutdown and is_stopped_by_pool and not world.faults.active.get("IMDS is down"):
        return Shutdown.REBOOT
    return host.shutdown


def _await_its_end(run, deadline):
    host = run.machine.host
    claim = run.machine.lock(CLAIM)

    def is_over():
        return host.world.cloud_init.has_finished or host.is_shutdown_announced or deadline.stopped()

    heed_second_run(run)
    while not is_over():
        run.clock.wait(lambda: is_over() or claim.holder(), deadline.remaining())
        heed_second_run(run)


def _let_script_finish(run, deadline, begun):
    host = run.machine.host
    runs_again = host.world.setup.userdata.runs_at_every_boot and begun is Shutdown.REBOOT
    if host.world.cloud_init.is_in_userdata and not runs_again:
        patience = deadline.at_most(bounds.SCRIPT_IN_SHUTDOWN)
        run.clock.wait(lambda: patience.stopped() or not host.is_running("cloud-init"), patience.remaining())
