"""The sections that judge calls. To add one, write a `PolicySection` and list it here."""

from npamp_guard.policy.sections.base import PolicySection
from npamp_guard.policy.sections.boundaries import Boundaries
from npamp_guard.policy.sections.capabilities import Capabilities
from npamp_guard.policy.sections.filesystem import Filesystem
from npamp_guard.policy.sections.multi_agent import MultiAgent
from npamp_guard.policy.sections.network import Network

# The order only decides which of two equally strict objections is reported.
SECTIONS: list[type[PolicySection]] = [
    Capabilities,
    MultiAgent,
    Filesystem,
    Network,
    Boundaries,
]
