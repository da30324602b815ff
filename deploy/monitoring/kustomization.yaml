# For GKE's managed Prometheus. dashboard.json is imported into Grafana by hand.
# With a Prometheus of your own, take this folder out of ../kubernetes/base/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - scrape.yaml
  - alerts.yaml
