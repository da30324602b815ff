# One ct5lp-hightpu-4t node for each pod, with 112 vCPUs and 192 GB.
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
        value: 2x2
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {google.com/tpu: 4, cpu: 64, memory: 144Gi}
          limits: {google.com/tpu: 4, memory: 144Gi}
