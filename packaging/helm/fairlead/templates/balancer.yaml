apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fairlead, namespace: {{ .Release.Namespace }}}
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
        checksum/config: {{ include "fairlead.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: fairlead
      hostNetwork: true
      priorityClassName: system-node-critical
      # A variable for each Service of the namespace is of no use here.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: fairlead
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            # Fairlead takes the interface that has this address.
            - name: FAIRLEAD_NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          securityContext:
            runAsUser: 0
            # Runtimes mount /proc/sys read-only otherwise, and the daemon sets accept_local on lo.
            privileged: true
            readOnlyRootFilesystem: true
          resources: {{- toYaml .Values.resources | nindent 12 }}
          livenessProbe:
            {{ include "fairlead.probe" . }}
            initialDelaySeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            {{ include "fairlead.probe" . }}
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
              {{- if .Values.sync.enabled }}
              - secret:
                  name: {{ .Values.sync.existingSecret | default "fairlead-sync" }}
                  items: [{key: key, path: sync.key}]
              {{- end }}
              {{- range .Values.secrets }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: socket, hostPath: {path: /run/fairlead, type: DirectoryOrCreate}}
        # What was last seen of the cluster, for a start while the API server is down.
        - {name: state, hostPath: {path: /var/lib/fairlead, type: DirectoryOrCreate}}
