"""One module for each part of a policy: it reads its section once, and then judges calls."""
