"""OpenAI-compatible APIs: Chat Completions and Responses."""
