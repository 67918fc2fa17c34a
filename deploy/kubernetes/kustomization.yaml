# Make the secrets first, as docs/deploying.md shows. Then: kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kernelfarm
resources: [tracker.yaml, devices.yaml, ray.yaml]
# Point these at the registry that you pushed the two images to.
images:
  - {name: kernelfarm, newName: registry.example/kernelfarm, newTag: 0.1.0}
  - {name: kernelfarm-ray, newName: registry.example/kernelfarm-ray, newTag: 0.1.0}
