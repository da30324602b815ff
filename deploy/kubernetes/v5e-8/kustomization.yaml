# One ct5lp-hightpu-8t node for each pod, with 224 vCPUs and 384 GB.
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
        value: 2x4
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {google.com/tpu: 8, cpu: 128, memory: 288Gi}
          limits: {google.com/tpu: 8, memory: 288Gi}
