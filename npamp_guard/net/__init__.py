"""Reaching servers: the HTTP client, address rules, trust and proxy credentials. No mitmproxy."""
