"""Talking to server.py, and reading what became of the calls."""

import json
import sys
from pathlib import Path

APP = Path(__file__).with_name("app.py")


class SmallServer:
    def __init__(self, journal):
        self.journal = journal
        self.command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("server.py")), str(journal)]

    @property
    def called(self):
        """The tools whose calls reached it."""
        messages = map(json.loads, self.journal.read_text().splitlines())
        return [message["params"]["name"] for message in messages if message["method"] == "tools/call"]


def calls(*wanted):
    """Lines for a server's input, from (tool, text) pairs. Their ids count from 0."""
    messages = (
        {
            "jsonrpc": "2.0",
            "id": n,
            "method": "tools/call",
            "params": {"name": tool, "arguments": {"text": text}},
        }
        for n, (tool, text) in enumerate(wanted)
    )
    return "".join(f"{json.dumps(message)}\n" for message in messages)


def answers(output):
    """The text of each result or error, in the order of the calls."""
    replies = sorted(map(json.loads, output.splitlines()), key=lambda reply: reply["id"])
    return [r["error"]["message"] if "error" in r else r["result"]["content"][0]["text"] for r in replies]


def audit_of(folder, kind="decision"):
    records = map(json.loads, (folder / ".npamp-guard" / "audit.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]
