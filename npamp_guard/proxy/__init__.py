"""The addons. The only package that imports mitmproxy.

A request is read by `lean_layer` or by `flow_layer`, and then served by `ingress`. mitmproxy's non-public
names stay in those layers, `link`, `pacing` and `launcher`, and its hook classes in `egress`.
"""
