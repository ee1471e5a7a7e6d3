"""Every bound of the core protocol: first the drafts' numbers, then ours."""

# Core, "Numeric Bounds and Timers".
MAX_FRAME = 1 << 24  # octets, with the header
MAX_TLVS = 64
MAX_CBOR_DEPTH = 8
INITIAL_WINDOW = 1 << 20

# Ours.
MAX_HANDSHAKE_FRAME = 1 << 13  # a Standard flight is at most 1,279 octets; room for other profiles' offers
MAX_CBOR_READS = 1 << 16  # one to three for each item, and one for each 64 KiB of a string
MAX_UNACKNOWLEDGED = 1024  # key updates that we still expect an acknowledgement for
RECEIVE_WINDOW = 2 * MAX_FRAME  # topped up when a quarter is used, so the largest frame always fits
KEY_UPDATE_FRAMES = 1 << 20  # the draft's ceilings for one key are 2^24 frames and 2^40 octets
KEY_UPDATE_OCTETS = 1 << 34
KEY_UPDATE_SECONDS = 3600.0  # the ceiling is seven days

# Ours, for whoever does the I/O.
HANDSHAKE_SECONDS = 10.0  # from the TCP connection, so it covers TLS too
MAX_OPEN_HANDSHAKES = 256  # and as many connections again that have yet to send an octet
HANDSHAKE_BURST_SECONDS = 0.05  # of CPU; beyond it, handshakes get half of the event loop's time
REFUSALS_LOGGED_PER_MINUTE = 20
CLOSE_SECONDS = 2.0
SILENT_INTERVALS = 5  # keep-alive intervals in a row with nothing heard, before the link counts as lost
TCP_KEEPALIVE_SECONDS = 10  # idle time, and time between probes
TCP_KEEPALIVE_PROBES = 3
HIGH_WATER = 1 << 18  # unsent octets above which senders are asked to wait
MAX_BACKLOG = 8 * MAX_FRAME  # unsent octets at which the association is given up
MAX_UNREAD_ANSWERS = 1 << 20  # octets of PONGs and acknowledgements to a peer that is not reading
