"""A simulated AWS that real clients can speak to over HTTP, on one loopback port.

It uses the standard library alone, so that it runs inside a bare container and shares no bug with the agent.
None of it was compared with real AWS. A reply that is not in AWS's documentation says where it comes from:
"reported" from the field, or a "guess".
"""

from .faults import Fault
from .group import Hook
from .scenarios import FAULTS
from .simulator import SimulatedAws
from .timeline import Call, Event

__all__ = ["FAULTS", "Call", "Event", "Fault", "Hook", "SimulatedAws"]
