"""A simulated AWS that real clients can speak to over HTTP, on one loopback port.

It uses the standard library alone, so that it runs inside a bare container and shares no bug with the agent.
None of it was compared with real AWS. Where a reply is not in AWS's documentation, a comment says where it comes from:
"Reported" means that users of AWS have described it, and "A guess" that there is no source.
"""

from .balancer import Balancer
from .faults import Fault
from .group import Hook, Peer
from .scenarios import FAULTS
from .simulator import SimulatedAws
from .timeline import Call, Event

__all__ = ["FAULTS", "Balancer", "Call", "Event", "Fault", "Hook", "Peer", "SimulatedAws"]
