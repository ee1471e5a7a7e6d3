from tests.tunnel.bench import bench

__all__ = ["bench"]
