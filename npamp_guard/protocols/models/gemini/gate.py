"""The gate for `generateContent`. Each event of a stream is like a whole reply, and has whole calls."""

from typing import Any

from npamp_guard.core.copying import replace
from npamp_guard.core.messages import Response
from npamp_guard.formats import sse
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.checker import ToolCallChecker
from npamp_guard.protocols.models.framing import Framing, JsonArray, ServerSentEvents
from npamp_guard.protocols.models.gemini.fields import located, spellings, value_of
from npamp_guard.protocols.models.gemini.prompt import HOSTED_RESULTS, hosted_name
from npamp_guard.protocols.models.json_gate import Body, JsonGate, tokens
from npamp_guard.protocols.models.provider import FAILED_DEPENDENCY
from npamp_guard.protocols.models.shapes import array, members
from npamp_guard.protocols.models.unnumbered import derived_id

_CALL_KEYS = spellings("functionCall")
_SOURCES = {"groundingMetadata": "grounding", "urlContextMetadata": "url_context"}
_IN_PARTS = "Its arguments come in parts (`streamFunctionCallArguments`), which some clients leave out."


def error_body(status: int, message: str) -> Body:
    name = "PERMISSION_DENIED" if status == 403 else "ABORTED"
    return {"error": {"code": status, "message": message, "status": name}}


class _Events(ServerSentEvents):
    keep_alive = b"\n"  # Google's SDK reads a comment as JSON, and fails


class ContentGate(JsonGate):
    KEYS = ("candidates", "usageMetadata", "promptFeedback", "error")

    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._denied_goes_on = False

    def _framing_of(self, head: Response) -> Framing | None:
        if self._settings["array"] and not sse.is_declared(head.headers):
            return JsonArray()
        return super()._framing_of(head) and _Events()

    def _error_event(self, message: str) -> tuple[str, Body]:
        return "", error_body(FAILED_DEPENDENCY, message)

    async def _read_reply(self, reply: Body) -> bool:
        self._note_model(reply.get("modelVersion"))
        usage = reply.get("usageMetadata")
        self._note_usage(
            tokens(usage, "promptTokenCount", "toolUsePromptTokenCount"),
            tokens(usage, "candidatesTokenCount", "thoughtsTokenCount"),
        )
        edited = False
        for index, candidate in enumerate(array(reply.get("candidates"))):
            candidate = members(candidate, "content")
            for field, tool in _SOURCES.items():
                if sources := value_of(candidate, field):
                    self._note_result(tool, "", sources)
            for part in array(members(candidate.get("content"), "parts").get("parts")):
                edited |= await self._read_part(index, members(part, *_CALL_KEYS))
            self.ended |= bool(value_of(candidate, "finishReason"))
        return edited

    async def _read_part(self, candidate: int, part: Body) -> bool:
        self._note_text((candidate, bool(part.get("thought"))), part.get("text"))
        for code, _ in located(part, "executableCode"):
            self._note_text((candidate, "code"), code.get("code"))
        for field in HOSTED_RESULTS:
            for result, _ in located(part, field):
                self._note_result(hosted_name(result), result.get("id"), result)
        calls = (members(part[key]) for key in _CALL_KEYS if part.get(key) is not None)
        return any([await self._read_call(call) for call in calls])

    async def _read_call(self, written: Body) -> bool:
        site, goes_on = CallSite(written, "args"), bool(value_of(written, "willContinue"))
        call = site.read()
        continues_denied = self._denied_goes_on and not (call.name or call.id or call.arguments)
        self._denied_goes_on = goes_on
        if continues_denied:
            return False
        if goes_on or value_of(written, "partialArgs") or not call.name:
            call = replace(call, flaw=_IN_PARTS)
        return await self._judge(site, replace(call, id=call.id or derived_id(call.name, site.arguments)))
