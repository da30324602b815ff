apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: slipstream, newTag: cpu}
configMapGenerator:
  - name: slipstream
    behavior: merge
    literals:
      - SLIPSTREAM_DEVICE=cpu
      - SLIPSTREAM_QUANTIZATION=int8
patches:
  # The server sizes its threads and its cache by the limits.
  - target: {kind: StatefulSet}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 4, memory: 8Gi}
          limits: {cpu: 4, memory: 8Gi}
