apiVersion: apps/v1
kind: Deployment
metadata:
  name: tracker
spec:
  # Two trackers behind one address would each know half the lab.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tracker}
  template:
    metadata:
      labels: {app: tracker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tracker
          image: kernelfarm
          args: [tracker, --listen, "0.0.0.0:9190", --lab, /lab, --metrics, "0.0.0.0:9191"]
          ports:
            - {name: tracker, containerPort: 9190}
            - {name: metrics, containerPort: 9191}
          # The kubelet's gRPC probe cannot speak TLS. The metrics come from the tracker's event loop.
          readinessProbe:
            tcpSocket: {port: tracker}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: lab, mountPath: /lab, readOnly: true}
      volumes:
        - name: lab
          secret: {secretName: lab, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: tracker
spec:
  selector: {app: tracker}
  ports:
    - {name: tracker, port: 9190, targetPort: tracker}
