# What every v5e overlay shares.
# A TPU needs locked memory. GKE's documentation says that from version 1.28 that takes no
# privileged container, capability or ulimit. `slipstream doctor` shows a pod's limit.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: slipstream, newTag: tpu}
configMapGenerator:
  - name: slipstream
    behavior: merge
    literals:
      # A pod that sees no chip then fails, and does not serve on its CPU.
      - SLIPSTREAM_DEVICE=tpu
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - op: add
        path: /spec/template/spec/nodeSelector
        value:
          cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
      - op: add
        path: /spec/template/spec/tolerations
        value:
          - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
