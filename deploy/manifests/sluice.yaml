# Made from deploy/chart: UPDATE_EXPECT=1 cargo xtask test chart::
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
      app.kubernetes.io/instance: "sluice"
  # The new agent stands by until the old one exits. For both to fit on a node, the pod declares no ports.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
        app.kubernetes.io/instance: "sluice"
      annotations:
        kubectl.kubernetes.io/default-container: sluice
        # Part of the pod, so that a change rolls out node by node. A ConfigMap's would reach all at once.
        sluice/config: |
          apiVersion: kubeproxy.config.k8s.io/v1alpha1
          clusterCIDR: SET-THE-POD-CIDR
          kind: KubeProxyConfiguration
          oomScoreAdj: -997
    spec:
      serviceAccountName: sluice
      priorityClassName: system-node-critical
      hostNetwork: true
      # The cluster's DNS is behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        - name: sysctls
          image: "registry.invalid/sluice:unset"
          imagePullPolicy: IfNotPresent
          command: [/sluice, --config=/etc/sluice/config.yaml, --init-only]
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            # Any other container has a read-only /proc/sys.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      containers:
        - name: sluice
          image: "registry.invalid/sluice:unset"
          imagePullPolicy: IfNotPresent
          command:
            - /sluice
            - --config=/etc/sluice/config.yaml
            - --hostname-override=$(NODE_NAME)
            - --master=$(API_SERVER)
            - --probe-socket=/run/sluice/probe
            - --hand-over=60s
          env:
            - name: API_SERVER
              value: "https://api-server.invalid:6443"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          readinessProbe:
            exec:
              command: [/sluice, --probe=ready, --probe-socket=/run/sluice/probe]
            timeoutSeconds: 5
            periodSeconds: 5
          livenessProbe:
            exec:
              command: [/sluice, --probe=live, --probe-socket=/run/sluice/probe]
            timeoutSeconds: 5
            periodSeconds: 30
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            # Kubernetes gives no capability to any other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
            - {name: run, mountPath: /run/sluice}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef:
                  fieldPath: metadata.annotations['sluice/config']
        - name: run
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi
