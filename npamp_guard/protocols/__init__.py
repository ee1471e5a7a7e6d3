"""All that is known of each protocol, its transports included. They know no engine: see `core/context.py`."""
