"""One request to a model and its reply: the tool calls in it, and what it cost."""

from collections.abc import Callable

from npamp_guard.core.calls import MODEL_APIS, EffectSource, Usage, Verdict
from npamp_guard.core.prompt import Message, Prompt, ToolCall
from npamp_guard.engine.call_state import CallState
from npamp_guard.engine.conversations import Conversation
from npamp_guard.engine.judge import Judge
from npamp_guard.engine.keep_alive import ticking
from npamp_guard.engine.tool_calls import ToolCalls


class Turn:
    def __init__(
        self,
        state: CallState,
        prompt: Prompt | None,
        conversation: Conversation | None,
        judge: Judge,
        tool_calls: ToolCalls,
    ) -> None:
        self.usage: Usage | None = None
        self.keep_alive: Callable[[], object] | None = None
        self._state = state
        self._offered = prompt.tools if prompt else ()
        self._conversation = conversation
        self._judge = judge
        self._tool_calls = tool_calls

    async def check(self, asked: ToolCall) -> Verdict | None:
        with ticking(lambda: self.keep_alive and self.keep_alive()):
            return await self._tool_calls.check(asked, self._state, self._offered, self._conversation)

    def observe(self, message: Message) -> None:
        if self._conversation is not None:
            self._conversation.observe(message)

    async def stored_as(self, *ids: str) -> None:
        if self._conversation is not None:
            await self._conversation.store_as(ids)

    async def save(self) -> None:
        if self._conversation is not None:
            await self._conversation.note_what_was_written()

    async def report_usage(self, usage: Usage | None) -> None:
        """Some servers report a running total, so only what is new is charged."""
        before, self.usage = self.usage, usage
        if usage is not None and before is not None:
            usage = Usage(
                usage.model,
                max(usage.input_tokens - before.input_tokens, 0),
                max(usage.output_tokens - before.output_tokens, 0),
            )
        call = self._state.call
        if call.effect_source is EffectSource.INVOCATION and call.protocol in MODEL_APIS:
            await self._judge.spend(self._state, usage)
