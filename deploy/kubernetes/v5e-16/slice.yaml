# It needs a release of LeaderWorkerSet that has volumeClaimTemplates. The tests have a schema only
# for its pods and claims. Its other fields follow that project's source.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Not `slipstream`: the controller needs this name for a headless Service of its own.
  name: slipstream-slice
  annotations:
    # A slice is a node pool, and two groups on one would each wait for the other's hosts.
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  # The leader is not ready until its followers have joined it.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart
    # pods-of-the-slice.yaml fills these in.
    leaderTemplate: {}
    workerTemplate: {}
    volumeClaimTemplates: []
