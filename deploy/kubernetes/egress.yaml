apiVersion: apps/v1
kind: Deployment
metadata: {name: egress}
spec:
  strategy: {type: Recreate}   # one pod at a time can have the claim; for more, keep the state in Redis
  selector: {matchLabels: {app: egress}}
  template:
    metadata: {labels: {app: egress}}
    spec:
      automountServiceAccountToken: false
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 60
      containers:
        - name: guard
          image: npamp-guard
          args: [serve, -c, /etc/npamp-guard/egress.yaml]
          startupProbe: {httpGet: {path: /healthz, port: 9090}, periodSeconds: 1, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /readyz, port: 9090}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: 9090}, timeoutSeconds: 5}
          resources: {requests: {cpu: 250m, memory: 1Gi}, limits: {memory: 1Gi}}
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
        - {name: config, configMap: {name: guard-config}}
        - {name: key, secret: {secretName: egress}}
        - {name: state, persistentVolumeClaim: {claimName: egress-state}}
        - {name: tmp, emptyDir: {}}
---
# Pins, budgets and the audit log, which must outlive the pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: egress-state}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: egress}
spec:
  selector: {app: egress}
  ports: [{name: npamp, port: 7443}]
