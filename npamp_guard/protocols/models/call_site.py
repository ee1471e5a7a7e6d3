"""One tool call, where it stands in a reply's JSON."""

import json
from typing import Any

from msgspec import Struct

from npamp_guard.core.prompt import ToolCall
from npamp_guard.protocols.models.checker import NOT_AN_OBJECT, Refusal, function_call
from npamp_guard.protocols.models.shapes import members, string


class CallSite(Struct, frozen=True):
    payload: dict[str, Any]  # has the name and the arguments
    arguments_key: str
    id_key: str = "id"
    wrapper: dict[str, Any] | None = None  # has the id, if the payload does not

    @property
    def arguments(self) -> Any:
        return self.payload.get(self.arguments_key)

    @property
    def _id_holder(self) -> dict[str, Any]:
        return self.payload if self.wrapper is None else self.wrapper

    def read(self) -> ToolCall:
        name = string(members(self.payload, "name", self.arguments_key).get("name"))
        call_id = string(members(self._id_holder, self.id_key).get(self.id_key))
        if isinstance(self.arguments, dict):
            return ToolCall(call_id, name, self.arguments)
        if isinstance(self.arguments, str | None):
            return function_call(call_id, name, self.arguments or "")
        return ToolCall(call_id, name, {"raw": self.arguments}, NOT_AN_OBJECT)

    def rename(self, refusal: Refusal, judged: ToolCall) -> None:
        self.payload["name"] = refusal.name
        if refusal.id != judged.id:
            self._id_holder[self.id_key] = refusal.id

    def set_arguments(self, arguments: dict[str, Any]) -> None:
        is_text = isinstance(self.arguments, str)
        self.payload[self.arguments_key] = json.dumps(arguments) if is_text else arguments

    def clear_arguments(self) -> None:
        if self.arguments:
            self.payload[self.arguments_key] = "" if isinstance(self.arguments, str) else {}
