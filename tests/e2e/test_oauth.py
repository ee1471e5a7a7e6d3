"""The MCP SDK's own OAuth client, signing in through a reverse listener."""

import httpx2
import pytest
from mcp.client.auth import OAuthFlowError
from mcp.client.auth.extensions.client_credentials import ClientCredentialsOAuthProvider
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

METADATA = "/.well-known/oauth-protected-resource/mcp"


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


@pytest.fixture(scope="module")
def protected(module_lab):
    """A server, the pair in front of it, and the resource that its metadata names."""

    async def mcp(request):
        if request.headers.get("authorization") == "Bearer granted":
            return JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}})
        challenge = f'Bearer error="invalid_token", resource_metadata="{host.origin}{METADATA}"'
        return Response(status_code=401, headers={"WWW-Authenticate": challenge})

    def answering(document):
        return lambda request: JSONResponse(document())

    def issuer():
        endpoints = {f"{name}_endpoint": f"{host.origin}/{name}" for name in ("token", "authorization")}
        return {"issuer": host.origin, "response_types_supported": ["code"], **endpoints}

    named = {}
    routes = [
        Route("/mcp", mcp, methods=["POST"]),
        Route(METADATA, answering(lambda: named | {"authorization_servers": [host.origin]})),
        Route("/.well-known/oauth-authorization-server", answering(issuer)),
        Route(
            "/token", answering(lambda: {"access_token": "granted", "token_type": "Bearer"}), methods=["POST"]
        ),
    ]
    host = module_lab.host(Starlette(routes=routes))
    pair = module_lab.pair(ingress={"reverse": [{"listen": "127.0.0.1:0", "to": host.origin}]})
    return host, pair, named


async def ping(host, pair):
    url = pair.ingress.reverse_url() + "/mcp"
    auth = ClientCredentialsOAuthProvider(url, Storage(), "app", "letmein", issuer=host.origin)
    async with httpx2.AsyncClient(auth=auth, trust_env=False) as client:
        return await client.post(url, json={"jsonrpc": "2.0", "id": 1, "method": "ping"})


@pytest.mark.filterwarnings("ignore")
async def test_the_resource_check_passes_and_discovery_goes_through_the_guard(protected):
    host, pair, named = protected
    named["resource"] = host.origin + "/mcp"
    assert (await ping(host, pair)).json()["result"] == {}
    (discovery,) = [each for each in pair.ingress.decisions() if each["url"].endswith(METADATA)][:1]
    assert (discovery["protocol"], discovery["method"]) == ("http", "GET")


@pytest.mark.filterwarnings("ignore")
async def test_metadata_that_names_another_server_still_fails_the_check(protected):
    host, pair, named = protected
    named["resource"] = "http://127.0.0.1:9/mcp"
    with pytest.raises(OAuthFlowError, match="does not match"):
        await ping(host, pair)
