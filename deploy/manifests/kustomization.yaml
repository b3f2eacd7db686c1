# Fill in the image and the API server's address, here or in an overlay, and replace
# SET-THE-POD-CIDR in sluice.yaml: no agent starts until then. Then run `kubectl apply -k`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sluice.yaml
images:
  - name: registry.invalid/sluice
    newName: registry.invalid/sluice
    newTag: unset
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: sluice, namespace: kube-system}
      spec:
        template:
          spec:
            containers:
              - name: sluice
                env:
                  - {name: API_SERVER, value: "https://api-server.invalid:6443"}
