"""The Model Context Protocol, over streamable HTTP, HTTP+SSE, WebSocket and stdio."""
