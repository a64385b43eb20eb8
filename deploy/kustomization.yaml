apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/postgres.yaml
  - kubernetes/oracle.yaml
# Its name carries a hash of the file, so a change of the settings rolls the pods.
configMapGenerator:
  - name: zoracle-config
    files: [oracle.toml]
images:
  - name: zoracle
    newName: registry.example/zoracle
    newTag: "0.1.0"
