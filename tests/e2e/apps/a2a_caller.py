"""A MAF app that talks to a remote agent. It runs under either MAF version."""

import httpx
from a2a.client import A2ACardResolver
from agent_framework.a2a import A2AAgent


async def converse(origin, binding, stream, prompts, card_path="/.well-known/agent-card.json"):
    """The answer to each prompt, or `raised: ` and why."""
    async with httpx.AsyncClient(timeout=60) as http:
        card = await A2ACardResolver(http, origin, card_path).get_agent_card()
        agent = A2AAgent(agent_card=card, http_client=http, supported_protocol_bindings=[binding])
        return [await _ask(agent, prompt, stream) for prompt in prompts]


async def _ask(agent, prompt, stream):
    try:
        response = agent.run(prompt, stream=True).get_final_response() if stream else agent.run(prompt)
        return (await response).text
    except Exception as error:
        return f"raised: {error}"
