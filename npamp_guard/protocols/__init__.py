"""One module a protocol: recognise a request, describe it as calls, and word a refusal."""
