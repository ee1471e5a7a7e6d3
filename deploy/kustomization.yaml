resources: [kubernetes/app.yaml, kubernetes/egress.yaml, kubernetes/network-policy.yaml]
configMapGenerator:
  - {name: ingress, files: [guard.yaml=ingress.yaml, WARD.md]}
  - {name: egress, files: [guard.yaml=egress.yaml, WARD.md]}
secretGenerator:
  - {name: ingress, files: [identity.pem=ingress.pem]}
  - {name: egress, files: [identity.pem=egress.pem]}
