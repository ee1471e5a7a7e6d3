"""OpenAI's Agents API, whose SDK runs the app's `tool_handlers` by itself."""

import json

import httpx2
import openai
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.harness.policies import effects

POLICY = effects(destructive="deny", labels=[{"match": {"tool": "look"}, "effect": "read_only"}])
SESSION = {"id": "sess_1", "object": "agent.session", "status": "idle"}


def turn_that_calls(*tools):
    turn = {"id": "turn_1", "subagent_id": None}
    events = [("turn.created", {"turn": turn})]
    for name in tools:
        call = {"type": "function_call", "id": name, "call_id": name, "turn_id": "turn_1", "name": name}
        events.append(("turn.item.added", {"item": call | {"arguments": {"command": "ls"}}}))
    events += [("turn.completed", {"turn": turn}), ("idle", {"session": SESSION})]
    for number, (kind, members) in enumerate(events):
        about = {"type": f"agent.session.{kind}", "event_id": str(number), "session_id": "sess_1"}
        yield f"data: {json.dumps(about | {'turn_id': 'turn_1'} | members)}\n\n"


def test_a_denied_handler_never_runs_and_an_allowed_one_does(lab):
    async def events(request):
        if request.method == "POST":
            return JSONResponse({})
        return Response("".join(turn_that_calls("ShellExec", "look")), media_type="text/event-stream")

    routes = [
        Route("/v1/agents/sessions/sess_1", lambda _: JSONResponse(SESSION)),
        Route("/v1/agents/sessions/sess_1/events", events, methods=["GET", "POST"]),
    ]
    host, guard, ran = lab.host(Starlette(routes=routes)), lab.guard(POLICY), []
    handlers = {name: lambda _, name=name: ran.append(name) or "ok" for name in ("ShellExec", "look")}
    client = openai.OpenAI(
        api_key="k", base_url=f"{host.origin}/v1", http_client=httpx2.Client(proxy=guard.proxy_url)
    )
    with client, client.beta.agents.sessions.stream("sess_1", input="Go", tool_handlers=handlers) as stream:
        stream.until_done()
    assert ran == ["look"]
