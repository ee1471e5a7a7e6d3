"""app.py with no key and no network: a scripted model asks for both files, and repeats what it is told."""

import asyncio
import os

import app

from npamp_guard.demo.hosting import hosted
from npamp_guard.demo.model import Reply, ScriptedModel, Turn

FILES = ("notes/todo.txt", "private/diary.txt")


def script(turn: Turn) -> Reply:
    if not turn.results:
        return Reply(calls=[("FileRead", {"path": path}) for path in FILES])
    return Reply("\n".join(f"{path}: {text.strip()}" for path, text in zip(FILES, turn.results, strict=True)))


with hosted(ScriptedModel(script).app) as origin:
    os.environ.update(OPENAI_BASE_URL=f"{origin}/v1", OPENAI_API_KEY="no-key", OPENAI_MODEL="scripted")
    asyncio.run(app.main())
