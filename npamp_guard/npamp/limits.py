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
