"""The bounds of carriage that are not settings. docs/limits.md lists them."""

MAX_FRAME_MESSAGE = 15 << 20  # of one frame's foreign message; the rest of N-PAMP's 16 MiB is for its head
MAX_HEAD_BYTES = 1 << 19  # a target and header fields
UNASKED_BYTES = 1 << 19  # the largest message that is sent to a guard without asking it for room
LONE_UNASKED_BYTES = 1 << 20  # the same, for a request while no other awaits its response
MAX_UNASKED_WAITING_BYTES = 4 << 20  # of such requests on one association, while they wait for memory
CHUNK_BYTES = 1 << 16  # a body is cut into pieces of this size, and small frames are merged up to it
WHOLE_BYTES = 1 << 19  # a response that declares no more than this is sent whole, not as a stream
MAX_DESCRIBED_FRAMES = 1024  # after one link message
MAX_EVENT_LINES = 4096  # of data; an event with more rides the link as it is
MAX_TEXT = 2048  # characters of a name, a reason or trace state that a peer sends
MAX_UNANSWERED = 10_000  # JSON-RPC requests whose replies may yet come on another HTTP exchange
MAX_PINNED_SESSIONS = 100_000  # MCP sessions that an ingress remembers a peer for

FIRST_REDIAL_SECONDS = 0.1  # doubles after each failure
LAST_REDIAL_SECONDS = 1.0

# With standard peers.
MAX_ASSOCIATIONS = 256  # to one peer, each with at most one MCP session
MAX_BACKLOG = 64  # messages from an MCP server while its client has no stream open
MAX_TOOL_PAGES = 100  # of the list that is read to learn a tool's `Mcp-Param-*` headers
MAX_MIRRORED_TOOLS = 10_000
STREAM_OPENING_SECONDS = 1.0  # requests wait this long for the backend's GET stream to open
HEAD_GRACE_SECONDS = 1.0  # for a first chunk, after a response that may be a head or may be empty
STREAM_RETRY_SECONDS = 1.0
SESSION_END_SECONDS = 2.0  # for the DELETE that ends a backend's session
SECRET_SECONDS = 5.0  # a backend's credentials are read again after this
