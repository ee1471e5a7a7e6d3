"""Read a conversation into digests, and find where a value came from. Pure."""
