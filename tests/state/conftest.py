from tests.state.stores import connect, shared_redis, state, store

__all__ = ["connect", "shared_redis", "state", "store"]
