# The ports between the hosts ask for no key: JAX's coordinator, the step plans and libtpu's own.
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
