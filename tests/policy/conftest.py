import pytest

from npamp_guard.core.calls import Call, Effect, EffectSource, Origin, Protocol
from npamp_guard.policy import load_policy


@pytest.fixture
def policy_of(tmp_path):
    def load(text):
        path = tmp_path / "WARD.md"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_policy(path, home="/home/agent", cwd="/workspace")

    return load


@pytest.fixture
def asked():
    """A tool call as a model asks for it."""

    def call(tool, arguments=None, **fields):
        fields = {
            "effect_source": EffectSource.UNLISTED,
            "origin": Origin.MODEL,
            "effect": Effect.DESTRUCTIVE,
            **fields,
        }
        arguments = arguments or {}
        return Call(
            Protocol.OPENAI, "tools/call", tool=tool, arguments=arguments, content=arguments, **fields
        )

    return call
