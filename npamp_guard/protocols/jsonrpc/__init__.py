"""JSON-RPC 2.0, which carries MCP and A2A."""
