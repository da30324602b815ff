# JAX's coordinator and libtpu's ports ask for no secret, and the step plans are not encrypted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipstream-slice
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: slipstream-slice
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: slipstream-slice
    - ports:
        - port: 8000
        - port: 9000
