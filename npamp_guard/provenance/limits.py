"""Every bound on what is remembered of conversations. docs/limits.md lists them."""

MAX_VALUE_CHARS = 64 << 10  # a longer value is never trusted
MAX_RECORDED_VALUES = 256  # of one call, whose sources are recorded and kept for its second sighting
MAX_NESTED_JSON = 3  # JSON inside a string inside JSON
MAX_STORED_TURNS = 2000  # of history on a server; what lies further back is unknown
MAX_RELAYED_TEXTS = 32  # of one reply or call, by which it is recognised in another conversation
CACHE_BYTES = 64 << 20  # of digests, in each of two caches
STORED_SECONDS = 30 * 24 * 3600  # as long as OpenAI keeps a response
