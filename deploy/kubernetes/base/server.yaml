# A StatefulSet, so that each pod finds its disk again, with the weights and the compiled programs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slipstream
spec:
  serviceName: slipstream
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: slipstream
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slipstream
        app.kubernetes.io/component: server
    spec:
      serviceAccountName: slipstream
      automountServiceAccountToken: false
      # Otherwise our own Service would set SLIPSTREAM_PORT, to a URL.
      enableServiceLinks: false
      # The sleep below, SLIPSTREAM_SHUTDOWN_TIMEOUT, 10 s for the processes to end, and 10 to spare.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # A new disk is root's. The group lets the server make a folder there that it owns.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: slipstream
          args: [serve]
          envFrom:
            - configMapRef:
                name: slipstream
          env:
            # Not optional, so that no pod serves without a key.
            - name: SLIPSTREAM_API_KEY
              valueFrom:
                secretKeyRef: {name: slipstream, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: slipstream, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 9000}
          # Two hours to download and compile. A start that fails does not wait for this: it exits.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1440
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server replaces a frozen front end itself, and much sooner than a pod can start.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 9
          lifecycle:
            # From SIGTERM on, new requests get 503. So first let the endpoints forget this pod.
            preStop:
              sleep: {seconds: 10}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
