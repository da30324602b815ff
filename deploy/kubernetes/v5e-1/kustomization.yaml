# One ct5lp-hightpu-1t node for each pod, with 24 vCPUs and 48 GB.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - ../components/tpu
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - op: add
        path: /spec/template/spec/nodeSelector/cloud.google.com~1gke-tpu-topology
        value: 1x1
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {google.com/tpu: 1, cpu: 16, memory: 32Gi}
          limits: {google.com/tpu: 1, memory: 32Gi}
