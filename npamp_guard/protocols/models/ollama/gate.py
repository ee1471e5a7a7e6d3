"""The gate for `/api/chat`. Each line of a stream is like a whole reply, and has whole calls."""

from npamp_guard.core.copying import replace
from npamp_guard.core.messages import Response, media_type
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.framing import Framing, JsonLines
from npamp_guard.protocols.models.json_gate import Body, JsonGate, tokens
from npamp_guard.protocols.models.shapes import array, members
from npamp_guard.protocols.models.unnumbered import derived_id


class OllamaGate(JsonGate):
    KEYS = ("message", "error")

    def _framing_of(self, head: Response) -> Framing | None:
        return JsonLines() if self._settings["stream"] or "ndjson" in media_type(head.headers) else None

    def _error_event(self, message: str) -> tuple[str, Body]:
        return "", {"error": message}

    async def _read_reply(self, reply: Body) -> bool:
        self._note_model(reply.get("model"))
        self._note_usage(tokens(reply, "prompt_eval_count"), tokens(reply, "eval_count"))
        message = members(reply.get("message"), "tool_calls")
        for key in ("thinking", "content"):
            self._note_text(key, message.get(key))
        edited = False
        for wrapper in array(message.get("tool_calls")):
            site = CallSite(members(members(wrapper, "function").get("function")), "arguments")
            call = site.read()
            # Newer servers give an id, but the Python client does not send it back.
            edited |= await self._judge(site, replace(call, id=derived_id(call.name, site.arguments)))
        self.ended = reply.get("done") is True
        return edited
