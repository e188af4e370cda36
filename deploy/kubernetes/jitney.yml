# GPU workers for the queue "embed", scaled from zero by KEDA. It assumes a Secret "jitney" with the
# key redis-url (and hf-token, for a private model), and a Prometheus that scrapes pods by these
# annotations. Push the image of the top-level Dockerfile to your registry, and name it in both
# Deployments. Name a storage class that many nodes can mount, if your default one is not such.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jitney-workers
spec:
  # An old pod gives up its GPU before the new one asks for it, so an update needs no spare GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 1800 # The old pod's grace period, and then a pull and a load.
  selector:
    matchLabels: {app: jitney-workers}
  template:
    metadata:
      labels: {app: jitney-workers}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      terminationGracePeriodSeconds: 660
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      automountServiceAccountToken: false
      # Or a Service named jitney-metrics would set JITNEY_METRICS_PORT to a URL.
      enableServiceLinks: false
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: jitney-models}
        - name: secrets
          secret:
            secretName: jitney
            items: [{key: redis-url, path: jitney_redis_url}]
      containers:
        - name: worker
          image: jitney:0.3.0
          command: [jitney, worker, embed, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          volumeMounts:
            - {name: secrets, mountPath: /etc/jitney/secrets, readOnly: true}
            - {name: models, mountPath: /models}
          env:
            - {name: JITNEY_SECRETS_DIR, value: /etc/jitney/secrets}
            - {name: HF_HOME, value: /models}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jitney, key: hf-token, optional: true}
            - {name: JITNEY_REQUIRE_GPU, value: "true"}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: "2", memory: 4Gi} # For a small encoder; a larger model needs more.
            limits: {nvidia.com/gpu: 1}
          livenessProbe:
            httpGet: {path: /healthz, port: 9464}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 9464}
            timeoutSeconds: 5
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jitney-exporter
spec:
  selector:
    matchLabels: {app: jitney-exporter}
  template:
    metadata:
      labels: {app: jitney-exporter}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      securityContext: {runAsNonRoot: true}
      automountServiceAccountToken: false
      enableServiceLinks: false
      volumes:
        - name: secrets
          secret:
            secretName: jitney
            items: [{key: redis-url, path: jitney_redis_url}]
      containers:
        - name: exporter
          image: jitney:0.3.0
          command: [jitney, exporter, embed, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          volumeMounts:
            - {name: secrets, mountPath: /etc/jitney/secrets, readOnly: true}
          env:
            - {name: JITNEY_SECRETS_DIR, value: /etc/jitney/secrets}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          readinessProbe:
            httpGet: {path: /readyz, port: 9464}
---
# The first worker downloads the model here, and it stays while there are no workers.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jitney-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: jitney-workers
spec:
  scaleTargetRef: {name: jitney-workers}
  minReplicaCount: 0
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Running tasks count too, so that the last worker stays until it is done.
        # Those that wait in a paused queue do not count, since no worker could start them.
        query: >-
          max(
            (jitney_queue_waiting{queue="embed"} unless on (queue) jitney_queue_paused == 1)
            + jitney_queue_running{queue="embed"}
            or jitney_queue_running{queue="embed"}
          )
        threshold: "500"
        ignoreNullValues: "false"
