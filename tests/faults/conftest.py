"""Every test here runs under `serve` and under stock mitmdump, with a server that records what reached it."""

import socket
import sys
from pathlib import Path

import pytest

from tests.harness import DEFAULT, PATIENCE
from tests.harness.guards import ANY_PORT, merged
from tests.harness.witness import Witness

SABOTAGE = Path(__file__).with_name("sabotage.py")


class Launcher:
    def __init__(self, lab, name):
        self.lab, self.is_stock = lab, name == "mitmdump"

    def new(self, side, policy=DEFAULT):
        guard = self.lab.new_guard(policy, side)
        return guard.in_stock("mitmdump", side) if self.is_stock else guard

    def guard(self, *stock_options, policy=DEFAULT, sabotage=None, **settings):
        guard = self.new("ingress", policy)
        if self.is_stock:
            guard.command += [*stock_options, *(["-s", SABOTAGE] if sabotage else [])]
        elif sabotage:
            guard.command[:3] = [sys.executable, SABOTAGE]
        config = merged({"ingress": {"listen": ANY_PORT}}, settings)
        return guard.start(config, env={"SABOTAGE": str(sabotage)})

    def pair(self, **settings):
        return self.lab.start_pair(self.new("ingress"), self.new("egress"), tapped=True, **settings)


@pytest.fixture(scope="module", params=["serve", "mitmdump"])
def module_launcher(request, module_lab):
    return Launcher(module_lab, request.param)


@pytest.fixture(params=["serve", "mitmdump"])
def launcher(request, lab):
    return Launcher(lab, request.param)


@pytest.fixture
def witness(lab):
    return Witness(lab)


@pytest.fixture
def connect(lab):
    """A socket to a guard's listener; with `tunnel_to`, inside a CONNECT."""

    def open_socket(guard, listener="ingress", tunnel_to=None):
        host, _, port = guard.address(listener).rpartition(":")
        sock = lab.enter_context(socket.create_connection((host, int(port)), PATIENCE))
        if tunnel_to:
            sock.sendall(f"CONNECT {tunnel_to} HTTP/1.1\r\nHost: {tunnel_to}\r\n\r\n".encode())
            assert b" 200 " in sock.recv(4096)
        return sock

    return open_socket
