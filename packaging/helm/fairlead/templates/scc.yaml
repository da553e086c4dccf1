{{- if .Values.openshift }}
{{- range $role := ternary (list "" "-receiver") (list "") .Values.receiver.enabled }}
{{- $isBalancer := empty $role }}
---
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $.Release.Name }}{{ $role }}
users: ["system:serviceaccount:{{ $.Release.Namespace }}:fairlead{{ $role }}"]
priority: null
allowHostDirVolumePlugin: true
allowHostNetwork: true
allowHostIPC: false
allowHostPID: false
allowHostPorts: false
allowPrivilegedContainer: {{ $isBalancer }}
allowedCapabilities: {{ ternary "[]" "[BPF, NET_ADMIN, PERFMON, SYS_ADMIN]" $isBalancer }}
defaultAddCapabilities: []
requiredDropCapabilities: []
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [configMap, hostPath, projected, secret]
{{- end }}
{{- end }}
