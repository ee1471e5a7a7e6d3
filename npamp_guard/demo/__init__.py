"""`npamp-guard demo`: a real agent, MCP server and pair of guards. Only the model is scripted."""
