version: 1
policy: WARD.md
identity: /run/secrets/guard/identity.pem
state: /var/lib/npamp-guard   # for several replicas, a redis:// URL, and this folder as `local`
health: {listen: "0.0.0.0:9090"}
limits: {memory_bytes: 512MiB}   # the container's memory must be at least 1.25 times this, plus 256 MiB
egress:
  listen: 0.0.0.0:7443
  peers:
    - {name: app, key: INGRESS_KEY}
  upstreams: ["https://api.openai.com/**"]
