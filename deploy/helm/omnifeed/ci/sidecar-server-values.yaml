# Beside a current server on object storage. Two connectors follow its change feed on localhost.
mode: sidecar
image:
  repository: registry.example.com/omnifeed
server:
  image: {tag: v0.17.1}
  cluster: s3://lake/clusters/company
  env:
    AWS_REGION: eu-west-1
  envFromSecrets: [lake-writer]
  secretEnv:
    OMNIGRAPH_SERVER_BEARER_TOKENS_JSON: {name: omnigraph, key: tokens}
defaults:
  settings:
    kafka: {brokers: kafka:9092}
  secretEnv:
    OMNIGRAPH_TOKEN: {name: omnigraph, key: omnifeed-token}
connectors:
  crm: {}
  crm-review:
    graph: crm
    settings:
      source: {branch: review}
serviceMonitor: {enabled: true}
