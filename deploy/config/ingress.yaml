version: 1
policy: WARD.md
identity: /run/secrets/guard/identity.pem
state: /var/lib/npamp-guard
health: {listen: "0.0.0.0:9090"}
limits: {memory_bytes: 512MiB}   # the container's memory must be at least 1.25 times this, plus 256 MiB
ingress:
  listen: 127.0.0.1:8080   # the app shares this network namespace
  export_ca: /run/guard-ca/ca.pem
  peers:
    - {url: "npamp://egress:7443", key: EGRESS_KEY}
