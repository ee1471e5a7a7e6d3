"""Calls in, a permit or a refusal out. The engine knows no protocol: see `core/adapter.py`."""
