# A kind cluster without kube-proxy.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
networking:
  kubeProxyMode: none
  podSubnet: 10.244.0.0/16
nodes:
  - role: control-plane
    # kind 0.31's image of the Kubernetes that Sluice is tested with. `--image` overrides it.
    image: &image kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48
  - role: worker
    image: *image
  - role: worker
    image: *image
