"""Which rows of a test are booted. `make test-boot` sets ALL_BOOTS, and CI clears it."""

import os


def sampled(sample, others):
    """Return the sample, and with ALL_BOOTS the other rows too."""
    if not os.environ.get("ALL_BOOTS"):
        return sample
    return [*sample, *(row for row in others if row not in sample)]
