"""The listeners' and connections' fixed limits. docs/security.md lists them with those that are settings."""

MAX_HEAD_BYTES = 256 << 10  # of an HTTP/1 request or response head, with whatever is pipelined behind it
OVERSIZE_GRACE_SECONDS = 1.5  # to see the end of a body that is too large, where its JSON-RPC id may be
WHOLE_BODY_BYTES = 64 << 10  # a reply of a declared length up to this is passed on in one piece
POOL_IDLE_SECONDS = 4  # under the 5 s at which uvicorn and Node close idle connections
POOL_IDLE_CONNECTIONS = 256  # for each server
LISTEN_BACKLOG = 2048
