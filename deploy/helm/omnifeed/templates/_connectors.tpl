{{/*
Every connector, merged over the defaults, checked and completed, as a YAML list. Each gains
name, id (the name as a DNS label), object (the name of its objects), service, container, port and portName.
*/}}
{{- define "omnifeed.connectors" -}}
{{- $all := list -}}
{{- $standalone := eq .Values.mode "standalone" -}}
{{- range $name, $given := .Values.connectors -}}
  {{- $c := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy ($given | default dict)) -}}
  {{- $_ := set $c "name" $name -}}
  {{- $_ = set $c "id" (include "omnifeed.dnsLabel" $name) -}}
  {{- $_ = set $c "object" (include "omnifeed.name" (list $ $name)) -}}
  {{- $_ = set $c "service" (include "omnifeed.serviceName" $c.object) -}}
  {{- $_ = set $c "container" ($standalone | ternary "omnifeed" (include "omnifeed.dnsLabel" (print "omnifeed-" $name))) -}}
  {{- $_ = set $c "port" (add $.Values.metrics.port ($standalone | ternary 0 (len $all))) -}}
  {{- $_ = set $c "portName" ($standalone | ternary "metrics" (printf "omnifeed-%d" (len $all))) -}}
  {{- if not $standalone }}{{ include "omnifeed.chooseRoute" (list $ $c) }}{{ end -}}
  {{- include "omnifeed.checkSettings" $c -}}
  {{- include "omnifeed.checkCredentials" $c -}}
  {{- include "omnifeed.mountSecrets" $c -}}
  {{- $_ = set $c.settings "name" $name -}}
  {{- $_ = set $c.settings "on_halt" "hold" -}}
  {{- $_ = set $c.settings "metrics" (dict "listen" (printf "%s:%d" $.Values.metrics.host $c.port)) -}}
  {{- $all = append $all $c -}}
{{- else -}}
  {{- fail "Name at least one connector: connectors.<name>.settings. The name is the prefix of its topics." -}}
{{- end -}}
{{- toYaml $all -}}
{{- end }}

{{/* Points a sidecar at the graph's files or at the server. Takes (list $ connector), and changes the connector. */}}
{{- define "omnifeed.chooseRoute" -}}
{{- $server := (first .).Values.server -}}
{{- $c := last . -}}
{{- if semverCompare "<1.29.0-0" (first .).Capabilities.KubeVersion.Version -}}
  {{- fail "Native sidecars need Kubernetes 1.29 or later. Use mode: standalone." -}}
{{- end -}}
{{- if $c.standby -}}
  {{- fail (printf "connectors.%s.standby needs mode: standalone, since the server has one pod." $c.name) -}}
{{- end -}}
{{- if eq $c.route "auto" -}}
  {{- $_ := set $c "route" (regexMatch "^v?0\\.(9|10)\\.[0-9]" $server.image.tag | ternary "files" "server") -}}
{{- end -}}
{{- $graph := $c.graph | default $c.name -}}
{{- $source := dict "uri" (printf "%s/graphs/%s.omni" (trimSuffix "/" $server.cluster) $graph) -}}
{{- if eq $c.route "server" -}}
  {{- if regexMatch "^v?0\\.[0-9]\\." $server.image.tag -}}
    {{- fail (printf "connectors.%s: server %s has no change feed. Use 0.10 or later, or route: files on 0.9." $c.name $server.image.tag) -}}
  {{- end -}}
  {{- if $c.settings.views -}}
    {{- fail (printf "connectors.%s has views, which a server cannot serve. Set its route to files." $c.name) -}}
  {{- end -}}
  {{- $source = dict "uri" (printf "http://127.0.0.1:%d/graphs/%s" (int $server.port) $graph) -}}
  {{- if hasKey $c.secretEnv "OMNIGRAPH_TOKEN" }}{{ $_ := set $source "token" "${OMNIGRAPH_TOKEN}" }}{{ end -}}
{{- end -}}
{{- $_ := set $c.settings "source" (mergeOverwrite $source ($c.settings.source | default dict)) -}}
{{- end }}

{{/* Adds each Secret that the settings read as ${file:/var/run/omnifeed/<secret>/<key>} to secretFiles. Changes the connector. */}}
{{- define "omnifeed.mountSecrets" -}}
{{- $c := . -}}
{{- range regexFindAll "\\$\\{file:/var/run/omnifeed/[^/}]+/" (toJson .settings) -1 -}}
  {{- $_ := set $c "secretFiles" (append $c.secretFiles (base .) | uniq) -}}
{{- end -}}
{{- end }}

{{- define "omnifeed.checkSettings" -}}
{{- $at := printf "connectors.%s.settings" .name -}}
{{- if not (dig "source" "uri" "" .settings) -}}
  {{- fail (printf "%s.source.uri is required: the graph, table or server to follow." $at) -}}
{{- end -}}
{{- if not (dig "kafka" "brokers" "" .settings) -}}
  {{- fail (printf "%s.kafka.brokers is required, there or in defaults.settings." $at) -}}
{{- end -}}
{{- if ne (.settings.name | default .name) .name -}}
  {{- fail (printf "%s.name: the connector's key is its name. Remove this setting." $at) -}}
{{- end -}}
{{- if hasKey .settings "metrics" -}}
  {{- fail (printf "%s.metrics: the probes depend on it. Use the chart's metrics.host and metrics.port." $at) -}}
{{- end -}}
{{- if ne (.settings.on_halt | default "hold") "hold" -}}
  {{- fail (printf "%s.on_halt must be hold: a connector that exits hides its reason in a crash loop." $at) -}}
{{- end -}}
{{- end }}

{{/* Anyone who can read a ConfigMap or a Deployment could read a credential that is written out. */}}
{{- define "omnifeed.checkCredentials" -}}
{{- $c := . -}}
{{- $at := printf "connectors.%s" .name -}}
{{- $values := dict "source.token" (dig "source" "token" "" .settings) "select.hash_key" (dig "select" "hash_key" "" .settings) -}}
{{- range $key, $value := dig "source" "storage_options" dict .settings -}}
  {{- $_ := set $values (print "source.storage_options." $key) $value -}}
{{- end -}}
{{- range $key, $value := dig "kafka" "client" dict .settings -}}
  {{- $_ := set $values (print "kafka.client." $key) $value -}}
{{- end -}}
{{- range $key, $value := dig "schema_registry" dict .settings -}}
  {{- $_ := set $values (print "schema_registry." $key) $value -}}
{{- end -}}
{{- if regexMatch "://[^/]*@" (dig "schema_registry" "url" "" .settings) -}}
  {{- fail (printf "%s.settings.schema_registry.url holds a credential. Use basic.auth.user.info, from a Secret." $at) -}}
{{- end -}}
{{- range $key, $value := $values -}}
  {{- $isFromFiles := regexMatch "^\\$\\{file:/[^}]+\\}(:\\$\\{file:/[^}]+\\})?$" (toString $value) -}}
  {{- if and $value (include "omnifeed.isCredential" $key) (not $isFromFiles) -}}
    {{- if not (regexMatch "^\\$\\{\\w+\\}$" (toString $value)) -}}
      {{- fail (printf "%s.settings.%s is a credential. Write ${file:/var/run/omnifeed/<secret>/<key>} there, or ${NAME} with NAME in secretEnv." $at $key) -}}
    {{- end -}}
    {{- $variable := regexFind "\\w+" $value -}}
    {{- if or (hasKey $c.env $variable) (not (or (hasKey $c.secretEnv $variable) $c.envFromSecrets)) -}}
      {{- fail (printf "%s.settings.%s uses %s, which must come from secretEnv or envFromSecrets." $at $key $value) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch "://[^/@]*:[^/@]*@|[?&]sig=" .settings.source.uri -}}
  {{- fail (printf "%s.settings.source.uri holds a credential. Use source.token or storage_options, from a Secret." $at) -}}
{{- end -}}
{{- include "omnifeed.checkEnv" (list $at .env) -}}
{{- end }}

{{/* Takes (list where env). */}}
{{- define "omnifeed.checkEnv" -}}
{{- range $name, $_ := last . -}}
  {{- if include "omnifeed.isCredential" $name -}}
    {{- fail (printf "%s.env.%s is a credential. Take it from a Secret with secretEnv." (first $) $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Whether a setting or variable of this name holds a secret itself, rather than a path or an id. */}}
{{- define "omnifeed.isCredential" -}}
{{- $ends := "password|passphrase|secret|token|tokens_json|key.pem|user.info|oauthbearer.config|(access|account|api|hash|master|sas)_key" -}}
{{- if and (regexMatch (printf "(?i)(%s)$" $ends) .) (not (hasSuffix "_AWS_SECRET" .)) }}yes{{ end -}}
{{- end }}
