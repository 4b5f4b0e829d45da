"""Every time that the promise depends on, in seconds."""

DEFAULT_DEADLINE = 1800.0
OVERTIME = 60  # past the deadline, for `always` steps
GRACE = 12  # past that, for a runner to stop its steps and decide; then it counts as frozen
QUEUE = 60  # for a runner to take up a run that was handed over
LOAD = 20  # for a guard to start, and to load what a signal needs
SCRIPT_IN_SHUTDOWN = 60  # for a script of the userdata to end, once a shutdown has begun
MOST_BOOTS = 5  # of one run

IMDS = 120  # for a late IMDS to say who we are
TARGET_LAG = 15  # after the instance starts, before IMDS's "no target state" is believed
DESTINATION = 300  # to learn whether the instance is bound for a warm pool

CALL = 5  # for one try at a listener, or one heartbeat
SLOW_CALL = 15  # for a later try, so that a slow link still gets through
HEAD_START = 10  # for each listener to answer, before the next is tried
PATIENCE = 60  # `run` waits this long for a listener; the guard goes on from there
DELIVERY = 3600
DELIVERY_LEASE = 180  # a process that delivers renews this; one that does not is frozen
LOOK_AGAIN = 60  # tags and group membership can be this late
SEARCH = 15  # `run` waits this long to learn whether anyone listens
TOO_EARLY = 30  # a stack that is between two states refuses signals for a while
HELD_BY_ANOTHER = 45  # after this, a wait state with no open hook of ours no longer holds up `run`
LAUNCH_AGE = 3600  # a run that begins later than this after the instance's start is not a launch

POLL = 5  # of IMDS by the watcher, as AWS advises for Spot notices
BLIND = 15  # with no look at IMDS for this long, the instance may have been to a warm pool and back


def backoff(tries: int, first: float, longest: float, jitter: float) -> float:
    """The pause after that many tries. It doubles, and half of it is `jitter`, so that a fleet retries apart."""
    return min(longest, first * 2.0 ** min(tries - 1, 30)) * (1 + jitter) / 2
