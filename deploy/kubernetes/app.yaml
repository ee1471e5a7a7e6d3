# The ingress is a sidecar: it starts before the app, and stops after it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      automountServiceAccountToken: false
      securityContext: {fsGroup: 10001}
      initContainers:
        - name: guard
          image: npamp-guard
          restartPolicy: Always
          startupProbe: {httpGet: {path: /readyz, port: 9090}, periodSeconds: 1, failureThreshold: 120}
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
      containers:
        - name: app
          image: your-app
          env:
            - {name: http_proxy, value: "http://127.0.0.1:8080"}
            - {name: https_proxy, value: "http://127.0.0.1:8080"}
            - {name: HTTP_PROXY, value: "http://127.0.0.1:8080"}
            - {name: HTTPS_PROXY, value: "http://127.0.0.1:8080"}
            - {name: SSL_CERT_FILE, value: /etc/guard-ca.pem}
          volumeMounts:   # the certificate alone, not its key
            - {name: state, mountPath: /etc/guard-ca.pem, subPath: mitmproxy-ca-cert.pem, readOnly: true}
      volumes:
        - {name: config, configMap: {name: ingress}}
        - {name: key, secret: {secretName: ingress}}
        - {name: state, emptyDir: {}}   # holds the audit log: use a claim to keep it
        - {name: tmp, emptyDir: {}}
