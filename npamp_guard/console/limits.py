"""The console's bounds. docs/console.md lists them."""

MAX_RECORDS = 4_000  # kept in memory for the page; the audit log has them all
MAX_WAITING_SHOWN = 50
MAX_TOOLS_SHOWN = 1_000
MAX_WATERFALL_ROWS = 300
MAX_CONNECTIONS = 128
CLOSE_SECONDS = 1
