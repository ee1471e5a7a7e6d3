"""Which provider's API a request is written in, if it is not OpenAI's."""

from typing import Any

from npamp_guard.core.adapter import ParsedRequest
from npamp_guard.core.calls import Call
from npamp_guard.core.messages import Request
from npamp_guard.protocols.agui import adapter as agui
from npamp_guard.protocols.http.requests import routed_path
from npamp_guard.protocols.models import unread
from npamp_guard.protocols.models.anthropic import adapter as anthropic
from npamp_guard.protocols.models.bedrock import adapter as bedrock
from npamp_guard.protocols.models.cohere import adapter as cohere
from npamp_guard.protocols.models.gemini import adapter as gemini
from npamp_guard.protocols.models.ollama import adapter as ollama
from npamp_guard.protocols.models.provider import Candidate, Provider

PROVIDERS: tuple[Provider, ...] = (gemini, bedrock, anthropic, ollama, cohere)

_OPENAI_PATHS = ("/chat/completions", "/responses")


def recognise(request: Request, document: Any, plain: Call) -> ParsedRequest | None:
    if request.method != "POST" or not isinstance(document, dict):
        return None
    candidate = Candidate(request, routed_path(request), document, plain)
    provider = next((each for each in PROVIDERS if each.has_its_path(candidate)), None)
    if provider is None and not _has_another_path(candidate):
        provider = next((each for each in PROVIDERS if each.has_its_body(candidate)), None)
    return None if provider is None or agui.has_ids(document) else provider.parsed(candidate)


def _has_another_path(candidate: Candidate) -> bool:
    return candidate.path.endswith(_OPENAI_PATHS) or unread.api_at(candidate.path, candidate.body) is not None
