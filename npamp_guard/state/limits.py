"""Every bound on what is stored, and on waiting for the store. docs/state.md lists them."""

LOCKED_SECONDS = 2.0  # for another process to release SQLite's write lock
REDIS_SECONDS = 3.0  # to connect, and for each answer
REDIS_CONNECTIONS = 16  # from one process
REDIS_PAUSE_SECONDS = 0.5  # after a failure, everything fails at once for this long
SWEEP_SECONDS = 60.0  # between removals of SQLite's expired rows

MAX_SERVERS = 1_000
MAX_TOOLS_PER_SERVER = 10_000
MAX_SERVER_CHARS = 2_048
MAX_NAME_CHARS = 256
MAX_DEFINITION_CHARS = 64 << 10  # a longer definition is pinned by its digest and its beginning
SWAP_ATTEMPTS = 20  # when other processes keep changing the same entries

MAX_WAITING = 1_000  # calls held for approval by one process
MAX_SHOWN_CHARS = 64 << 10  # of a held call's arguments
LEASE_SECONDS = 5.0  # a held call stops being listed this long after its guard dies
