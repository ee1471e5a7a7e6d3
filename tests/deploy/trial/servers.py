"""A scripted model, an MCP server and a stand-in for the collector. Each prints what reaches it."""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from npamp_guard.demo.model import Reply, ScriptedModel
from npamp_guard.demo.notes import notes_server

CALLS = [("read_note", {"name": "plan"}), ("delete_note", {"name": "plan"})]


class Printed(list):
    def append(self, tool):
        print("ran", tool, flush=True)


def script(turn):
    done = len(turn.results)
    return Reply(calls=[CALLS[done]]) if done < len(CALLS) else Reply(" | ".join(turn.results))


async def collect(request):
    print("collected", request.url.path, flush=True)
    return Response(media_type="application/x-protobuf")


if sys.argv[1] == "collector":
    uvicorn.run(
        Starlette(routes=[Route("/v1/{signal}", collect, methods=["POST"])]), host="0.0.0.0", port=4318
    )
else:
    app = notes_server(Printed()).streamable_http_app(host="0.0.0.0")
    app.routes.append(Mount("/model", ScriptedModel(script).app))
    uvicorn.run(app, host="0.0.0.0", port=443, ssl_certfile="/trial/tls.pem", ssl_keyfile="/trial/tls.key")
