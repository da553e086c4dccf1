{{/* The text of fairlead.yaml. */}}
{{- define "fairlead.config" -}}
{{- $text := include (ternary "fairlead.configFromValues" "fairlead.configFromFile" (empty .Values.configFile)) . -}}
{{- if not (get (fromYaml $text) "kubernetes" | default dict).pools -}}
  {{- fail "there is no pool of addresses for Services. Add --set 'pools[0].name=default,pools[0].addresses=FIRST-LAST', or give a file that has kubernetes.pools with --set-file configFile=FILE" -}}
{{- end -}}
{{- $text -}}
{{- end -}}

{{- define "fairlead.configFromValues" -}}
{{- $pools := deepCopy (.Values.pools | default list) -}}
{{- $config := dict "kubernetes" (dict "pools" $pools) -}}
{{- $needsGroup := not (empty .Values.vrrp.vips) -}}
{{- range $pools -}}
  {{- if not (or .vrrp $.Values.bgp $.Values.config.bgp) }}{{ $_ := set . "vrrp" $.Values.vrrp.id }}{{ end -}}
  {{- if eq (int .vrrp) (int $.Values.vrrp.id) }}{{ $needsGroup = true }}{{ end -}}
{{- end -}}
{{- if $needsGroup }}{{ $_ := set $config "vrrp" (list .Values.vrrp) }}{{ end -}}
{{- with .Values.class }}{{ $_ := set $config.kubernetes "class" . }}{{ end -}}
{{- with .Values.bgp }}{{ $_ := set $config "bgp" (deepCopy .) }}{{ end -}}
{{- if and .Values.sync.enabled (not (get .Values.config "sync" | default dict).key) -}}
  {{- $_ := set $config "sync" (dict "key_file" "sync.key") -}}
{{- end -}}
{{- toYaml (mergeOverwrite $config (deepCopy .Values.config)) -}}
{{- end -}}

{{/* The file is kept as text: Helm's YAML would drop its comments, and turn `off` into `false`. */}}
{{- define "fairlead.configFromFile" -}}
{{- $file := fromYaml .Values.configFile -}}
{{- with $file.Error -}}
  {{- fail (printf "configFile is not a configuration. Give it with --set-file, not --set, and try `fairlead check` on it: %s" .) -}}
{{- end -}}
{{- range list "pools" "class" "bgp" "config" -}}
  {{- if get $.Values . }}{{ fail (printf "configFile is the whole configuration, so `%s` would be ignored. Move it into the file" .) }}{{ end -}}
{{- end -}}
{{- if or (hasKey $file "sync") (not .Values.sync.enabled) -}}
  {{- trim .Values.configFile -}}
{{- else if hasPrefix "{" (trim .Values.configFile) -}}
  {{- toYaml (set $file "sync" (dict "key_file" "sync.key")) -}}
{{- else -}}
  {{- printf "%s\nsync:\n  key_file: sync.key" (trim .Values.configFile) -}}
{{- end -}}
{{- end -}}

{{/* Asks the daemon alone, never the API server, wherever `http.listen` has put it. */}}
{{- define "fairlead.probe" -}}
{{- $http := get (include "fairlead.config" . | fromYaml) "http" | default dict -}}
{{- $listen := ternary (toString $http.listen) "127.0.0.1:8404" (not (kindIs "invalid" $http.listen)) -}}
{{- if contains ":" $listen -}}
  {{- $host := regexReplaceAll ":[0-9]+$" $listen "" | trimAll "[]" -}}
  {{- if has $host (list "0.0.0.0" "::") }}{{ $host = "127.0.0.1" }}{{ end -}}
httpGet: {host: {{ quote $host }}, port: {{ regexFind "[0-9]+$" $listen }}, path: /healthz}
{{- else -}}
exec: {command: [/usr/bin/fairlead, status]}
{{- end -}}
{{- end -}}
