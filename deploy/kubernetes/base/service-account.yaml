# It has no rights. Grant it a bucket, by Workload Identity, to serve a gs:// checkpoint.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slipstream
