apiVersion: v1
kind: Service
metadata:
  name: slipstream
spec:
  selector:
    app.kubernetes.io/name: slipstream
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 9000, targetPort: grpc, appProtocol: kubernetes.io/h2c}
