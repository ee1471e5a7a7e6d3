"""Peers that know N-PAMP and nothing of the guard link: the egress serves them, the ingress uses them."""
