"""The configuration file: its keys, the types of their values, and reading it."""
