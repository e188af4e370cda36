apiVersion: 1
providers:
  - name: jitney
    type: file
    options:
      path: /etc/grafana/dashboards
