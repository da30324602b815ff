apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: slipstream
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: slipstream
      app.kubernetes.io/component: server
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
