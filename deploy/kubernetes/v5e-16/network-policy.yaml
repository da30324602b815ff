# JAX's coordinator and libtpu's ports ask for no secret, and the step plans are not encrypted.
# A cluster that does not enforce network policies accepts this one and leaves the ports open.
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
