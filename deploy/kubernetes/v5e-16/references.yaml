# Kustomize adds a hash to the ConfigMap's name, and cannot know where a custom resource uses it.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
