# As v5e-16, with eight hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../v5e-16
patches:
  - target: {kind: LeaderWorkerSet}
    patch: |-
      apiVersion: leaderworkerset.x-k8s.io/v1
      kind: LeaderWorkerSet
      metadata: {name: slipstream-slice}
      spec:
        leaderWorkerTemplate:
          size: 8
          leaderTemplate: {spec: {nodeSelector: {cloud.google.com/gke-tpu-topology: 4x8}}}
          workerTemplate: {spec: {nodeSelector: {cloud.google.com/gke-tpu-topology: 4x8}}}
