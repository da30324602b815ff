# It reads these through the Custom Metrics Stackdriver Adapter, and follows the one that asks most.
# They are aliases, which have one series for a pod however many replicas it holds.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slipstream
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: slipstream}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: prometheus.googleapis.com|vllm:num_requests_waiting|gauge}
        target: {type: AverageValue, averageValue: "10"}
    # With enough pods the queue is empty. Without these two, busy pods would then be taken away.
    - type: Pods
      pods:
        metric: {name: prometheus.googleapis.com|jetstream_slots_used_percentage|gauge}
        target: {type: AverageValue, averageValue: 800m}
    - type: Pods
      pods:
        metric: {name: prometheus.googleapis.com|vllm:kv_cache_usage_perc|gauge}
        target: {type: AverageValue, averageValue: 800m}
  # A pod takes minutes to start, and the queue stays long until it has.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
        - {type: Percent, value: 50, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
