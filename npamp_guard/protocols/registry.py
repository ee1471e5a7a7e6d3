"""The protocols that the guard knows, in the order in which they are asked to recognise a request.

JSON-RPC bodies are read before any of these: see `rpc.py`.
"""

from npamp_guard.core.adapter import Adapter
from npamp_guard.protocols import durable
from npamp_guard.protocols.a2a import adapter as a2a
from npamp_guard.protocols.agui import adapter as agui
from npamp_guard.protocols.models import recognition, unread
from npamp_guard.protocols.models.openai import adapter as openai

ADAPTERS: tuple[Adapter, ...] = (
    a2a,
    durable,
    recognition,  # the other providers, whose bodies may look like OpenAI's
    openai,
    agui,
    unread,
)
