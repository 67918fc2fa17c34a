# A device on each node that is labelled kernelfarm/key=cpu. Copy it for each kind of node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: device
spec:
  selector:
    matchLabels: {app: device}
  template:
    metadata:
      labels: {app: device}
    spec:
      nodeSelector: {kernelfarm/key: cpu}
      # SIGTERM lets the present lease finish.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: device
          image: kernelfarm
          # The agent cannot see the container's memory limit, so it is told what to stay under.
          args: [device, --credentials, /credentials/device.json, --key, cpu, --name, "$(NODE)",
                 --memory, "2560", --cache, "1024"]
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          # With the kubelet's static CPU policy, equal whole numbers give it cores of its own.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: device-credentials, defaultMode: 0440}
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
---
# Devices run clients' code, so they may reach the tracker and DNS, and nothing else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: device
spec:
  podSelector:
    matchLabels: {app: device}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: tracker}
      ports:
        - {port: 9190}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
