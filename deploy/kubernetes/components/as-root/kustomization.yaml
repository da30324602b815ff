# For nodes on which only root may open /dev/vfio. The pod still has no capability.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: slipstream
    behavior: merge
    literals:
      # The server refuses a cache that an earlier pod made as another user.
      - XDG_CACHE_HOME=/cache/root
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - {op: replace, path: /spec/template/spec/securityContext/runAsNonRoot, value: false}
      - {op: replace, path: /spec/template/spec/securityContext/runAsUser, value: 0}
  - target: {kind: LeaderWorkerSet}
    patch: |-
      apiVersion: leaderworkerset.x-k8s.io/v1
      kind: LeaderWorkerSet
      metadata: {name: slipstream-slice}
      spec:
        leaderWorkerTemplate:
          leaderTemplate: {spec: {securityContext: {runAsNonRoot: false, runAsUser: 0}}}
          workerTemplate: {spec: {securityContext: {runAsNonRoot: false, runAsUser: 0}}}
