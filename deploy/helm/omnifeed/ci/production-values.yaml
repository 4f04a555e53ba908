# Two connectors on a secured Kafka: one on S3 by workload identity, with a standby, and one behind a server.
image:
  repository: registry.example.com/omnifeed

serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/omnifeed

defaults:
  settings:
    kafka:
      brokers: kafka-0:9093,kafka-1:9093,kafka-2:9093
      replication_factor: 3
      client:
        security.protocol: SASL_SSL
        sasl.mechanism: SCRAM-SHA-512
        sasl.username: omnifeed
        sasl.password: ${file:/var/run/omnifeed/kafka-omnifeed/password}
        ssl.ca.location: /var/run/omnifeed/kafka-ca/ca.crt
  secretFiles: [kafka-ca]

connectors:
  crm:
    standby: true
    env:
      AWS_REGION: eu-west-1
    settings:
      source: {uri: s3://lake/crm.omni}
      snapshot: {order: storage, incremental: true}
      on_gap: diff  # Recommended for LanceDB too, whose optimize() removes old versions.
      views:
        employment: {path: [WorksAt]}
  research:
    settings:
      source:
        uri: https://omnigraph.example.com/graphs/research
        token: ${file:/var/run/omnifeed/omnigraph-omnifeed/token}
      format: upsert

serviceMonitor: {enabled: true}
prometheusRule:
  enabled: true
  runbookUrl: https://git.example.com/omnifeed/blob/main/docs/runbook.md
dashboard: {enabled: true}
