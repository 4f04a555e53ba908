# One connector for all of a cluster's graphs, and for those that are added later.
# Each graph gets its own topics, tenants.<graph>.<kind>.<type>, and the alerts name it.
mode: sidecar
image:
  repository: registry.example.com/omnifeed
server:
  existingClaim: omnigraph-cluster
  secretEnv:
    OMNIGRAPH_SERVER_BEARER_TOKENS_JSON: {name: omnigraph, key: tokens}
connectors:
  tenants:
    graph: "*"
    settings:
      kafka: {brokers: kafka:9092}
      snapshot: {order: storage, incremental: true}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
