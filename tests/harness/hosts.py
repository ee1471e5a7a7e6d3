"""Any ASGI app on loopback, with a record of what reached it."""

import contextlib

from npamp_guard.demo.hosting import hosted
from tests.harness.seen import Seen


class Host:
    def __init__(self, app, port=0):
        self.app = app  # may be replaced, if it needs no start-up
        self.requests = []
        self._running = contextlib.ExitStack()

        async def recording(scope, receive, send):
            await self.app(scope, await self._record(scope, receive), send)

        self.origin = self._running.enter_context(hosted(recording, port))
        self.address = self.origin.removeprefix("http://")

    async def _record(self, scope, receive):
        """Reads the whole body, whether the app would or not, and returns what gives it to the app."""
        if scope["type"] == "lifespan":
            return receive
        messages = []
        while scope["type"] == "http" and (not messages or messages[-1].get("more_body")):
            messages.append(await receive())
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        headers = [(name.decode(), value.decode("latin-1")) for name, value in scope["headers"]]
        body = b"".join(message.get("body", b"") for message in messages)
        self.requests.append(Seen(scope.get("method", "GET"), target, headers, body))

        async def replay():
            return messages.pop(0) if messages else await receive()

        return replay

    def saw(self, text):
        """Whether any request held this text."""
        return any(text in seen.target or text.encode() in seen.body for seen in self.requests)

    def close(self):
        self._running.close()
