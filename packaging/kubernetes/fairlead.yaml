# Fairlead on every node of a cluster, as the Helm chart renders it. Set the image and the pool's
# addresses below. Then apply it, and make the key that the balancers share:
#
#   kubectl apply -f fairlead.yaml
#   kubectl -n fairlead create secret generic fairlead-sync --from-literal=key="$(openssl rand -hex 16)"
#
# After a change to the ConfigMap: kubectl -n fairlead rollout restart daemonset/fairlead
---
apiVersion: v1
kind: Namespace
metadata:
  name: fairlead
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
    security.openshift.io/scc.podSecurityLabelSync: "false"
  annotations:
    openshift.io/node-selector: ""   # the control plane's nodes too
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fairlead, namespace: fairlead}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: fairlead, namespace: fairlead}
data:
  fairlead.yaml: |
    kubernetes:
      pools:
      - addresses:
        - 198.18.0.200-198.18.0.220
        name: default
        vrrp: 51
    sync:
      key_file: sync.key
    vrrp:
    - id: 51
      interval: 100ms
      preempt: false
      version: 3
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fairlead}
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fairlead}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fairlead, namespace: fairlead}
rules:
  # Through Leases the balancers find each other, and agree on which one assigns addresses.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fairlead, namespace: fairlead}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fairlead, namespace: fairlead}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fairlead}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # A new pod copies its peers' connections before the next pod stops.
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: fairlead}
      annotations:
        checksum/config: "5ee8efd922de15c2bb396c4040723b7d89641d818761bd266d06fbfc50f908f5"
    spec:
      serviceAccountName: fairlead
      hostNetwork: true
      priorityClassName: system-node-critical
      # A variable for each Service of the namespace is of no use here.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: fairlead
          image: "localhost/fairlead:latest"
          imagePullPolicy: IfNotPresent
          env:
            # Fairlead takes the interface that has this address.
            - name: FAIRLEAD_NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          securityContext:
            runAsUser: 0
            # Runtimes mount /proc/sys read-only otherwise, and the daemon sets accept_local on lo.
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: 8404, path: /healthz}
            initialDelaySeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 8404, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/fairlead, readOnly: true}
            - {name: pins, mountPath: /sys/fs/bpf}
            - {name: socket, mountPath: /run/fairlead}
            - {name: state, mountPath: /var/lib/fairlead}
      volumes:
        - name: config
          projected:
            defaultMode: 256   # only root may read
            sources:
              - configMap: {name: fairlead}
              - secret:
                  name: fairlead-sync
                  items: [{key: key, path: sync.key}]
        - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: socket, hostPath: {path: /run/fairlead, type: DirectoryOrCreate}}
        # What was last seen of the cluster, for a start while the API server is down.
        - {name: state, hostPath: {path: /var/lib/fairlead, type: DirectoryOrCreate}}
