apiVersion: v1
kind: ConfigMap
metadata: {name: fairlead, namespace: {{ .Release.Namespace }}}
data:
  fairlead.yaml: |
    {{- include "fairlead.config" . | nindent 4 }}
{{- if and .Values.sync.enabled (not .Values.sync.existingSecret) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace "fairlead-sync" }}
---
apiVersion: v1
kind: Secret
metadata: {name: fairlead-sync, namespace: {{ .Release.Namespace }}}
data:
  key: {{ dig "data" "key" (randAlphaNum 32 | b64enc) $installed }}
{{- end }}
