"""The gates' own limits. The bytes that one may hold are bounded by a setting."""

MAX_CALLS_PER_REPLY = 4096
