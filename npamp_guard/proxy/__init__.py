"""The addons. The only package that imports mitmproxy.

Its non-public names stay in `client_layers`, `server_layers` and `launcher`,
and its hook classes in `egress`.
"""
