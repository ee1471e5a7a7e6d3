"""Stands in for `python`, where the guard and not the test starts the program:

    python -I -S stand_in.py SOCKET ARGUMENT...

It hands its arguments, folder, environment and streams to `processes.ForkingPython`, and exits as they do.
"""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as channel:
    channel.connect(sys.argv[1])
    socket.send_fds(channel, [b"."], [0, 1, 2])
    channel.sendall(
        json.dumps({"arguments": sys.argv[2:], "cwd": os.getcwd(), "env": dict(os.environ)}).encode()
    )
    channel.shutdown(socket.SHUT_WR)
    sys.exit(int(channel.recv(16)))
