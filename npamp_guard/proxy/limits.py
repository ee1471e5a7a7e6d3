"""The listeners' fixed limits. docs/security.md lists them with those that are settings."""

OVERSIZE_GRACE_SECONDS = 1.5  # to see the end of a body that is too large, where its JSON-RPC id may be
LISTEN_BACKLOG = 2048
