apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slipstream
spec:
  maxUnavailable: 1
  # A pod that cannot start should not hold up its node's upgrade.
  unhealthyPodEvictionPolicy: AlwaysAllow
  # A slice's followers count too, since the loss of any host stops it.
  selector:
    matchLabels:
      app.kubernetes.io/name: slipstream
