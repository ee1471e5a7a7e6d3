"""The result that a Responses server awaits for each kind of built-in call, saying that it was refused."""

import json
from typing import Any

from npamp_guard.protocols.models.openai.items import APPROVAL

_CANNOT_EXECUTE = 126  # as a shell reports it
_BLANK_SCREEN = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def results_for(kind: str, call_id: str, reason: str) -> list[dict[str, Any]]:
    """The result; then a message with the reason, if that kind of result has no room for text."""
    result = {"type": f"{kind}_output", "call_id": call_id}
    note = {"type": "message", "role": "user", "content": reason}
    match kind:
        case "shell_call":
            outcome = {"type": "exit", "exit_code": _CANNOT_EXECUTE}
            return [{**result, "output": [{"stdout": "", "stderr": reason, "outcome": outcome}]}]
        case "local_shell_call":
            output = json.dumps({"stdout": "", "stderr": reason, "exit_code": _CANNOT_EXECUTE})
            return [{"type": result["type"], "id": call_id, "output": output}]
        case "apply_patch_call":
            return [{**result, "status": "failed", "output": reason}]
        case "computer_call":
            screen = {"type": "computer_screenshot", "image_url": _BLANK_SCREEN}
            return [{**result, "status": "incomplete", "output": screen}, note]
        case "tool_search_call":
            return [{**result, "type": "tool_search_output", "execution": "client", "tools": []}, note]
        case "mcp_approval_request":
            request_id = call_id.removeprefix(f"{APPROVAL}:")
            answer = {"type": "mcp_approval_response", "approval_request_id": request_id}
            return [{**answer, "approve": False, "reason": reason}]
        case _:
            return [{**result, "output": reason}]
