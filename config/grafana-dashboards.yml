# For /etc/grafana/provisioning/dashboards/. Put grafana-dashboard.json in the directory below.
apiVersion: 1
providers:
  - name: midwatch
    type: file
    options:
      path: /var/lib/grafana/dashboards/midwatch
