# standalone  One Deployment per connector. Use this in production.
# sidecar     One pod: the OmniGraph server, and each connector as a native sidecar.
# embedded    As sidecar, but your own chart makes the pod from this chart's named templates.
mode: standalone

image:
  # Required. No image is published: build the Dockerfile and push it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: ""

# Required, at least one. The key is the connector's name and the prefix of its topics.
# Each takes the keys of `defaults`, which it is merged over. Lists replace, maps merge.
connectors: {}
#  crm:
#    settings:
#      source: {uri: s3://lake/crm.omni}
#      snapshot:
#        order: storage  # Streams the rows without sorting them.
#        incremental: true  # Later snapshots do not hold up live commits.
#  docs:
#    settings:
#      source: {uri: s3://lake/lancedb, key: [id]}
#      snapshot: {order: storage, incremental: true}
#      on_gap: diff  # Recommended for LanceDB, whose optimize() removes old versions.
#  tenants:
#    settings:
#      source: {uri: "s3://lake/tenants/*"}  # Every graph, folder or table there.

defaults:
  # The settings file. The chart sets name, metrics and on_halt. Write a credential as
  # ${file:/var/run/omnifeed/<secret>/<key>}: the chart mounts that Secret, and it rotates without a restart.
  settings: {}
  # Plain variables.                           AWS_REGION: eu-west-1
  env: {}
  # Variables from Secrets, for ${VARIABLE}. They change only with a restart.
  #                                            KAFKA_PASSWORD: {name: kafka, key: password}
  secretEnv: {}
  # Secrets whose keys all become variables.
  envFromSecrets: []
  # More Secrets to mount at /var/run/omnifeed/<secret>/<key>, such as certificates.
  secretFiles: []
  # Mounts of the pod's `volumes`.
  volumeMounts: []
  # Sized for the benchmark's memory target, 600 MB. No CPU limit, since a snapshot uses what it is given.
  resources:
    requests: {cpu: 250m, memory: 640Mi}
    limits: {memory: 1Gi}

  # Standalone only: a second replica that takes over when the first goes quiet.
  standby: false

  # Sidecar and embedded only: the graph's id in the server's cluster. Default: the connector's name.
  # "*" follows all of the cluster's graphs, and those that are added later.
  graph: ""
  # Sidecar and embedded only: files, server, or auto, which reads the files of releases 0.9 and 0.10
  # and asks the server on localhost otherwise. It goes by server.image.tag.
  route: auto
  # Sidecar and embedded only. Off, because a container that is being restarted makes its pod unready.
  livenessProbe: false

# The OmniGraph server. Embedded mode reads only image.tag, port, cluster and volumeName.
server:
  image:
    repository: ghcr.io/modernrelay/omnigraph-server
    # Must be a release that serves your cluster's storage format.
    tag: v0.10.0
    pullPolicy: IfNotPresent
  port: 8080
  # OMNIGRAPH_CLUSTER: an object storage URI, or the path at which the volume is mounted. Keep it out of
  # /var/lib/omnigraph, the home of the image's own user, which Debian 13 closes to every other user.
  cluster: /srv/omnigraph
  # Required when `cluster` is a path: the PersistentVolumeClaim that holds the applied cluster.
  existingClaim: ""
  volumeName: cluster
  env: {}
  # The server needs tokens.    OMNIGRAPH_SERVER_BEARER_TOKENS_JSON: {name: omnigraph, key: tokens}
  secretEnv: {}
  envFromSecrets: []
  resources: {}
  service:
    type: ClusterIP
    annotations: {}

# Where sorts spill when keys outgrow memory.
scratch:
  # Standalone only: outgrowing an emptyDir evicts the whole pod, so a sidecar's has no limit.
  sizeLimit: 10Gi
  # Any volume source in place of the emptyDir, such as `ephemeral`.
  volume: {}

# Default: the longest transaction.timeout.ms (60 s), for which a commit can block, plus 30 s.
# In sidecar mode 30 s more, because the server is stopped first.
terminationGracePeriodSeconds: null

serviceAccount:
  create: true
  name: ""
  # For workload identity.      eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/omnifeed
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
podLabels: {}
volumes: []
nodeSelector: {}
tolerations: []
# Default, for a connector with a standby: prefer different nodes.
affinity: {}
priorityClassName: ""

metrics:
  # "[::]" in an IPv6 cluster.
  host: 0.0.0.0
  # Sidecars share a pod, so they count up from here in name order.
  port: 9464

# The next three need the Prometheus Operator. Enable one monitor or the other.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Where your people read docs/runbook.md. Each alert links to a section of it.
  runbookUrl: docs/runbook.md

# A ConfigMap for Grafana's dashboard loader. Enable it in one release only.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
