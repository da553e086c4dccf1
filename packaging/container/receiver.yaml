# The receiver on every node, for backends of dsr, ipip and gue. Set the image and the services.
# On OpenShift, apply receiver-scc.yaml too.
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
metadata: {name: fairlead-receiver, namespace: fairlead}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata: {name: fairlead-receiver, namespace: fairlead}
data:
  # Only `services`, `defaults`, `gue_port` and `kubernetes.pools` from the balancers' file. The pods follow any change.
  fairlead.yaml: |
    services:
      - {name: ingress-http, vips: 198.18.0.100, port: 80, forward: ipip, backends: 198.18.0.8/29}
      - {name: ingress-https, vips: 198.18.0.100, port: 443, forward: ipip, backends: 198.18.0.8/29}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fairlead-receiver, namespace: fairlead}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fairlead-receiver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fairlead-receiver}
    spec:
      serviceAccountName: fairlead-receiver
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: receiver
          image: localhost/fairlead:latest   # push it to a registry that the nodes can reach
          imagePullPolicy: IfNotPresent
          # With --keep, replacing the pod disturbs no connection.
          args: [receiver, run, --keep]
          env:
            # With a `kubernetes` section, the receiver takes the interface that has this address.
            - name: FAIRLEAD_NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # Outside /sys, where the default AppArmor profile forbids writing.
            - {name: FAIRLEAD_PIN_DIR, value: /run/bpf/fairlead}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_ADMIN]
            # SELinux lets no ordinary container load a BPF program.
            seLinuxOptions: {type: spc_t}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
          readinessProbe:
            exec: {command: [/usr/bin/fairlead, receiver, status]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/fairlead, readOnly: true}
            - {name: pins, mountPath: /run/bpf}
      volumes:
        - {name: config, configMap: {name: fairlead-receiver}}
        - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
