{{- if .Values.receiver.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: fairlead-receiver, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ .Release.Name }}-receiver}
rules:
  # Only to learn of addresses that Services keep outside the pools.
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ .Release.Name }}-receiver}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-receiver}
subjects:
  - {kind: ServiceAccount, name: fairlead-receiver, namespace: {{ .Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fairlead-receiver, namespace: {{ .Release.Namespace }}}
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
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.receiver.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.receiver.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: receiver
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # With --keep, replacing the pod disturbs no connection.
          args: [receiver, run, --keep]
          env:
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
          resources: {{- toYaml .Values.receiver.resources | nindent 12 }}
          readinessProbe:
            exec: {command: [/usr/bin/fairlead, receiver, status]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/fairlead, readOnly: true}
            - {name: pins, mountPath: /run/bpf}
      volumes:
        # The receiver follows changes of the file, and reads none of its key files.
        - {name: config, configMap: {name: fairlead}}
        - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
{{- end }}
