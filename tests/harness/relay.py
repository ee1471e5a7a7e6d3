"""A TCP relay that keeps all it carries, and can fall silent or hang up."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = target  # HOST:PORT; may be changed for later connections
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.sent = bytearray()  # toward the target
        self.received = bytearray()
        self.connections = 0
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def captured(self):
        return bytes(self.sent + self.received)

    def stall(self):
        """Pass nothing, either way, and keep the connections open."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        """End the connections there are. New ones are still taken."""
        for end in list(self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.cut()
        self.resume()
        self.server_close()

    def carry(self, near):
        self.connections += 1
        host, _, port = self.target.rpartition(":")
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as far:
            self._sockets |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near, self.received), daemon=True)
            back.start()
            self._pump(near, far, self.sent)
            back.join()
            self._sockets -= {near, far}

    def _pump(self, source, sink, capture):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                capture += data
                sink.sendall(data)
        self._flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.carry(self.request)
