apiVersion: 1
providers:
  - name: omnifeed
    type: file
    options:
      path: /var/lib/grafana/dashboards
