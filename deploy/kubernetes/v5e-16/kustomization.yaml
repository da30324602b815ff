# One server over a slice of four hosts. Each host is the node and the pod of v5e-4.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../v5e-4
  - slice.yaml
  - network-policy.yaml
configurations:
  - references.yaml
configMapGenerator:
  - name: slipstream
    behavior: merge
    literals:
      - SLIPSTREAM_MODEL=meta-llama/Llama-3.1-70B-Instruct
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - op: replace
        path: /spec/template/spec/nodeSelector/cloud.google.com~1gke-tpu-topology
        value: 4x4
      # LeaderWorkerSet gives each container these variables, and those that libtpu needs.
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - serve
          - --nnodes=$(LWS_GROUP_SIZE)
          - --node-rank=$(LWS_WORKER_INDEX)
          - --master-addr=$(LWS_LEADER_ADDRESS)
      # The hosts prove this to one another. Without it they use the API key, which clients know.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: SLIPSTREAM_SLICE_SECRET
          valueFrom:
            secretKeyRef: {name: slipstream, key: slice-secret, optional: true}
      # Each host downloads the whole checkpoint.
      - op: replace
        path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage
        value: 200Gi
  - target: {kind: HorizontalPodAutoscaler}
    patch: |-
      - op: replace
        path: /spec/scaleTargetRef
        value:
          apiVersion: leaderworkerset.x-k8s.io/v1
          kind: LeaderWorkerSet
          name: slipstream-slice
      - {op: replace, path: /spec/maxReplicas, value: 2}
# These run in order, after the patches.
transformers:
  - pods-of-the-slice.yaml
