"""N-PAMP as bytes in, events out. Nothing here does I/O, reads a clock or imports the rest of the guard.

"Core" in a comment is draft-bubblefish-npamp-02; "binding" is its companion `10_handshake_binding`.
"""
