# The least that installs: one connector on a graph in object storage.
image:
  repository: registry.example.com/omnifeed
connectors:
  crm:
    settings:
      source: {uri: s3://lake/crm.omni}
      snapshot: {order: storage, incremental: true}
      kafka: {brokers: kafka:9092}
    envFromSecrets: [lake-reader]
