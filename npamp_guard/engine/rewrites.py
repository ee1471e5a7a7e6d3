"""The only changes that are made to a request: redactions, and the reasons for refused tool calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from npamp_guard.core.calls import Call, denial
from npamp_guard.core.errors import Refused
from npamp_guard.core.messages import Request
from npamp_guard.engine.judge import CallState, Judge
from npamp_guard.engine.model_turn import with_reasons
from npamp_guard.engine.relay import with_body
from npamp_guard.formats import codings, strict_json
from npamp_guard.protocols import jsonrpc, mcp_headers
from npamp_guard.protocols.reading import ParsedRequest


def _cannot_redact(why: str) -> Refused:
    return Refused(denial("guard.redact", f"Policy orders a redaction, but {why}.", "Leave that data out."))


def redacted(case: CallState, content: Any) -> Any:
    """`content` as it may leave; the same object if policy orders no change."""
    call = case.call if content is case.call.content else replace(case.call, content=content)
    redaction = None if content is None else case.policy.redact(call)
    if redaction is None:
        return content
    case.rewrites += [f"redacted {note}" for note in redaction.notes]
    return redaction.content


def as_sent(call: Call, content: Any) -> Call:
    """A JSON-RPC call as the next guard will see it."""
    if content is call.content or not isinstance(content, dict) or "jsonrpc" not in content:
        return call
    arguments = jsonrpc.params_of(content).get("arguments") if call.tool else content.get("params")
    return replace(call, content=content, arguments=arguments)


async def rewrite(
    judge: Judge, request: Request, reading: ParsedRequest, cases: Sequence[CallState]
) -> tuple[Request, list[Call]]:
    """The request to forward, and its calls as they then are."""
    contents = [case.call.content for case in cases]
    if judge.observing:
        return request, [case.call for case in cases]
    if reading.dialect is not None and reading.document is not None:
        amended = await with_reasons(judge, cases[0].session, reading.dialect, reading.document)
        if amended is not None:
            contents = [amended]
            cases[0].rewrites.append("gave the model the reason for a refused call")
    contents = [redacted(case, content) for case, content in zip(cases, contents, strict=True)]
    calls = [as_sent(case.call, content) for case, content in zip(cases, contents, strict=True)]
    if not any(case.rewrites for case in cases):
        return request, calls

    if reading.document is None:
        if cases[0].call.content.encode() != codings.decode(
            request.headers, request.body, judge.limits.body_bytes
        ):
            raise _cannot_redact("the body is not UTF-8 text")
        body = contents[0].encode()
    else:
        is_batch = isinstance(reading.document, list) and cases[0].call.content is not reading.document
        body = strict_json.dumps(contents if is_batch else contents[0])
        try:
            mcp_headers.require_agreement(request.headers, [c for c in contents if isinstance(c, dict)])
        except jsonrpc.Invalid:
            raise _cannot_redact("a header repeats the value") from None
    return replace(request, headers=with_body(request.headers, body), body=body), calls
