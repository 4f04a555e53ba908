apiVersion: v2
name: omnifeed
description: Change data capture from OmniGraph graphs and Lance tables to Kafka, exactly once
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.27.0-0"
keywords: [cdc, kafka, lance, omnigraph]
