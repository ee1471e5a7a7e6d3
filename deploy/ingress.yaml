version: 1
policy: WARD.md
identity: /run/secrets/guard/identity.pem
state: /var/lib/npamp-guard
health: {listen: "0.0.0.0:9090"}
ingress:
  listen: 127.0.0.1:8080   # the app shares this network namespace
  peers:
    - {url: "npamp://egress:7443", key: EGRESS_KEY}
