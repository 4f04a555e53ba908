# Beside a 0.10 server on a volume. The connector reads the graph's files.
mode: sidecar
image:
  repository: registry.example.com/omnifeed
server:
  existingClaim: omnigraph-cluster
  secretEnv:
    OMNIGRAPH_SERVER_BEARER_TOKENS_JSON: {name: omnigraph, key: tokens}
connectors:
  crm:
    settings:
      kafka: {brokers: kafka:9092}
      snapshot: {order: storage, incremental: true}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
