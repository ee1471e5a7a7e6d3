"""Prompts that tell the scripted model which tools to call.

then(together(call("a"), call("b", x=1)), call("c"))

asks for `a` and `b` in one reply and for `c` in the next. The model then answers `SAW: ` and the results,
joined by ` | `. To any other prompt it answers `ECHO: ` and the prompt.
"""

import json


def call(tool, /, **arguments):
    return f"CALL {tool} {json.dumps(arguments)}"


def together(*calls):
    return " ;; ".join(calls)


def then(*replies):
    return " THEN ".join(replies)


def calls_due(prompt, answered):
    """The calls of the first reply that has no results yet."""
    for reply in prompt.split(" THEN "):
        calls = [text.split(" ", 2)[1:] for text in reply.split(" ;; ")]
        if answered < len(calls):
            return [(tool, json.loads(arguments)) for tool, arguments in calls]
        answered -= len(calls)
    return []
