# The StatefulSet's pod becomes both of the slice's, so that all hosts have the same settings.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: copy-the-pod
replacements:
  - source: {kind: StatefulSet, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths:
          - spec.leaderWorkerTemplate.leaderTemplate
          - spec.leaderWorkerTemplate.workerTemplate
  - source: {kind: StatefulSet, fieldPath: spec.volumeClaimTemplates}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths:
          - spec.leaderWorkerTemplate.volumeClaimTemplates
---
# A follower has no HTTP port. It keeps the sleep before SIGTERM, to outlast its leader's drain.
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: make-the-followers
target: {kind: LeaderWorkerSet}
patch: |-
  - op: replace
    path: /spec/leaderWorkerTemplate/workerTemplate/metadata/labels/app.kubernetes.io~1component
    value: follower
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/ports}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/startupProbe}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/readinessProbe}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/livenessProbe}
---
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: drop-the-original
patch: |-
  $patch: delete
  apiVersion: apps/v1
  kind: StatefulSet
  metadata: {name: slipstream}
