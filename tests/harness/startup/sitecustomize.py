"""Loaded through PYTHONPATH by every Python process that a test starts, the agent's own included."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
import loopback_only

loopback_only.install_for_good()
if "TEST_CRASH_POINTS" in os.environ:
    import crash_points

    crash_points.install()
if "TEST_SHORTAGES" in os.environ:
    import shortage

    shortage.install()
sys.path.pop(0)
