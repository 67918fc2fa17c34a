# Builders and runners for `kernelfarm tune --ray`. It needs the KubeRay operator.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: builders
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  headGroupSpec:
    # The tune itself runs here, so no builder does.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
          - name: head
            image: kernelfarm-ray
            env:
              - {name: KERNELFARM_CREDENTIALS, value: /credentials/client.json}
              # For tunes from outside, through ray://. See docs/ray.md.
              - {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {memory: 4Gi}
            volumeMounts:
              - {name: credentials, mountPath: /credentials, readOnly: true}
        volumes:
          - name: credentials
            secret: {secretName: client-credentials, defaultMode: 0440}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: worker
              image: kernelfarm-ray
              resources:
                requests: {cpu: "4", memory: 4Gi}
                limits: {cpu: "4", memory: 4Gi}
