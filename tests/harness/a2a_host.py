"""A MAF agent behind the A2A SDK's server: JSON-RPC at /rpc/v1 and HTTP+JSON at /rest, in 1.0 and 0.3."""

from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from agent_framework import Agent
from agent_framework.a2a import A2AExecutor
from agent_framework.openai import OpenAIChatCompletionClient
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from starlette.applications import Starlette

from tests.harness.hosts import Host

PATHS = {"JSONRPC": "/rpc/v1", "HTTP+JSON": "/rest"}


class A2aHost(Host):
    """It keeps push configurations, but never calls their URLs."""

    def __init__(self, model, card_path):
        app = Starlette()
        super().__init__(app)
        self.model = model
        self.card = AgentCard(
            name="helper",
            description="Repeats what it is told",
            version="1",
            default_input_modes=["text"],
            default_output_modes=["text"],
            capabilities=AgentCapabilities(streaming=True, push_notifications=True, extended_agent_card=True),
            supported_interfaces=[
                AgentInterface(url=self.origin + path, protocol_binding=binding, protocol_version="1.0")
                for binding, path in PATHS.items()
            ],
        )
        direct = DefaultAsyncHttpxClient(trust_env=False)
        openai = AsyncOpenAI(api_key="no-key", base_url=model.url, http_client=direct)
        agent = Agent(OpenAIChatCompletionClient("scripted", async_client=openai), name="helper")
        handler = DefaultRequestHandler(
            agent_executor=A2AExecutor(agent, stream=True),
            task_store=InMemoryTaskStore(),
            agent_card=self.card,
            extended_agent_card=self.card,
            push_config_store=InMemoryPushNotificationConfigStore(),
        )
        app.routes.extend(create_agent_card_routes(self.card, card_url=card_path))
        app.routes.extend(create_jsonrpc_routes(handler, PATHS["JSONRPC"], enable_v0_3_compat=True))
        app.routes.extend(
            create_rest_routes(handler, enable_v0_3_compat=True, path_prefix=PATHS["HTTP+JSON"])
        )
