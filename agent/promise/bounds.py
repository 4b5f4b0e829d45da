"""Every time that the promise depends on, in seconds."""

# The run.
DEFAULT_DEADLINE = 1800.0
OVERTIME = 60  # Past the deadline, for `always` steps.
GRACE = 12  # Past that, for a runner to stop its steps and decide. Then it counts as frozen.
QUEUE = 60  # For a runner to take up a run that was handed over.
LOAD = 20  # For a guard to start, and to load what a signal needs.
SCRIPT_IN_SHUTDOWN = 60  # For a script of the userdata to end, once a shutdown has begun.
MOST_BOOTS = 5  # The number of boots that one run may take.

# Learning about the instance.
IMDS = 120  # For a late IMDS to give the instance's id.
TARGET_LAG = 15  # After the instance starts, before IMDS's "no target state" is believed.
DESTINATION = 300  # To learn whether the instance is bound for a warm pool.

# Sending the verdict.
CALL = 5  # For one try at a listener, or one heartbeat.
SLOW_CALL = 15  # For a later try, so that a slow link still gets through.
HEAD_START = 10  # For each listener to answer, before the next is tried.
PATIENCE = 60  # `run` waits this long for a listener. The guard goes on from there.
DELIVERY = 3600  # For all the tries.
DELIVERY_LEASE = 180  # A process that delivers renews this. One that does not is frozen.
LATE_LISTENER = 60  # Tags and group membership can be this late.
SEARCH = 15  # `run` waits this long to learn whether anyone listens.
TOO_EARLY = 30  # A stack that is between two states refuses signals for a while.
HELD_BY_ANOTHER = 45  # After this, a wait state in which none of the agent's hooks is open no longer holds up `run`.
UNINSTALLED = 120  # If the agent's package is gone, SUCCESS waits this long for it, as `register` needs it.
NO_ROUTE = 120  # SUCCESS waits this long for Auto Scaling or Elastic Load Balancing, if that was never reached.
LAUNCH_AGE = 3600  # A run that begins later than this after the instance's start is not a launch.

# The watcher.
POLL = 5  # Between two polls of IMDS, as AWS advises for Spot notices.
BLIND = 15  # With no answer from IMDS for this long, the instance may have been to a warm pool and back.

# Marking an instance whose health check fails. All the instances of a group must agree on the first two.
TURN = 30  # The order in which they may go changes this often.
TURN_OPEN = 15  # A look must come this early in a turn, so that its mark shows before the next.
LOOK_AND_MARK = 10  # For both the look at the group and the mark.
HEALTH_LOOKUPS = 600  # For the check's values to be looked up again, through an outage.

_MOST_DOUBLINGS = 30  # More could overflow a float.


def backoff(tries: int, first: float, longest: float, jitter: float) -> float:
    """The pause after that many tries. It doubles, and half of it is `jitter`, so that a fleet retries apart."""
    doublings = min(tries - 1, _MOST_DOUBLINGS)
    full_pause = min(longest, first * 2.0**doublings)
    return full_pause * (1 + jitter) / 2
