# What all hardware shares. Apply one of the folders beside this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - service.yaml
  - service-account.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
  - ../../monitoring
configMapGenerator:
  # Any flag of `slipstream serve`, as its variable. A change here replaces the pods.
  - name: slipstream
    literals:
      - SLIPSTREAM_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - SLIPSTREAM_LOG_FORMAT=json
      - SLIPSTREAM_SHUTDOWN_TIMEOUT=90
