# Set the image to yours, which holds pipeline.py in /app, and mount the data.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline-train
spec:
  # The broker refuses a producer whose code differs from the running ones', so the old must all go first.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: feedline-train }
  template:
    metadata:
      labels: { app: feedline-train }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      # On SIGTERM a producer hands its work back to the broker and exits, so it drains with no preStop hook.
      terminationGracePeriodSeconds: 10
      containers:
        - name: producer
          image: my-pipeline:1
          args: [produce, "pipeline.py:train", --data-port=7703]
          env:
            - { name: FEEDLINE_BROKER, value: "feedline-broker:7700" }
            - { name: FEEDLINE_KEY_FILE, value: /etc/feedline/key }
            - { name: FEEDLINE_LOG_FORMAT, value: json }
          ports:
            - { name: rows, containerPort: 7703 }
          readinessProbe: # The port opens once the pipeline has loaded and the broker has admitted it.
            tcpSocket: { port: rows }
          resources:
            limits: { cpu: "8", memory: 16Gi } # So 8 workers, and a buffer of 4 GiB.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: key, mountPath: /etc/feedline, readOnly: true }
      volumes:
        - name: key
          secret: { secretName: feedline-key, defaultMode: 288 } # 0440
---
# Needs an adapter that offers Prometheus's metrics as external metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: feedline-train
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: feedline-train }
  minReplicas: 1
  maxReplicas: 32
  metrics:
    - type: External
      external:
        metric:
          name: feedline_workers_wanted
          selector:
            matchLabels: { stream: train }
        target: { type: AverageValue, averageValue: "8" } # Workers in a pod.
  behavior:
    scaleDown: # Slowly: trainers pause to validate, and a shard that moves is replayed.
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 60 }
