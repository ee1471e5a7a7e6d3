"""Run in a network namespace of its own: an app that ignores proxies, and nftables to redirect it."""

import json
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx

from tests.harness import Lab

APP_ADDRESS, SERVER_NAME = "127.0.0.77", "localhost"

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with Lab(Path(sys.argv[1])) as lab:
    authority = lab.authority()
    servers = [lab.raw(), lab.raw(tls=authority.context())]
    pair = lab.pair(ingress={"transparent": "127.0.0.1:0"}, outbound={"ca": str(authority.path)})
    port = pair.ingress.address("transparent").rpartition(":")[2]
    # A deployment tells the app from the guard by user. Here there is one user, so it is by address.
    rules = f"""table ip guard {{ chain out {{
        type nat hook output priority -100;
        ip saddr {APP_ADDRESS} meta l4proto tcp redirect to :{port}
    }}
    }}"""
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)

    trust = ssl.create_default_context(cafile=pair.ingress.ca)
    transport = httpx.HTTPTransport(local_address=APP_ADDRESS, verify=trust)
    with httpx.Client(transport=transport, trust_env=False, timeout=30) as app:
        urls = [server.origin.replace("127.0.0.1", SERVER_NAME) for server in servers]
        statuses = [app.request(method, url).status_code for url in urls for method in ("GET", "PURGE")]
    with socket.create_connection(("127.0.0.1", servers[0].port), 30, (APP_ADDRESS, 0)) as other:
        other.sendall(b"\x00 not HTTP\r\n\r\n")
        other.recv(4096)
    arrived = [seen.method for server in servers for seen in server.requests]
    connections = [server.connections for server in servers]
    print(json.dumps([statuses, arrived, connections, len(pair.egress.decisions())]))
