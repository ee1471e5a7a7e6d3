apiVersion: apps/v1
kind: Deployment
metadata: {name: egress}
spec:
  selector: {matchLabels: {app: egress}}
  template:
    metadata: {labels: {app: egress}}
    spec:
      automountServiceAccountToken: false
      securityContext: {fsGroup: 10001}
      containers:
        - name: guard
          image: npamp-guard
          readinessProbe: {httpGet: {path: /readyz, port: 9090}}
          livenessProbe: {httpGet: {path: /healthz, port: 9090}}
          resources: {requests: {memory: 256Mi}}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/npamp-guard}
            - {name: key, mountPath: /run/secrets/guard}
            - {name: state, mountPath: /var/lib/npamp-guard}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: egress}}
        - {name: key, secret: {secretName: egress}}
        - {name: state, emptyDir: {}}   # holds the audit log: use a claim to keep it
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: egress}
spec:
  selector: {app: egress}
  ports: [{name: npamp, port: 7443}]
