# First: feedline keygen key && kubectl create secret generic feedline-key --from-file=key
apiVersion: v1
kind: Service
metadata:
  name: feedline-broker
spec:
  # Headless, so that no proxy hides a producer's address from the broker.
  clusterIP: None
  selector: { app: feedline-broker }
  ports:
    - { name: control, port: 7700 }
    - { name: relay, port: 7701 }
    - { name: store, port: 7702 }
    - { name: metrics, port: 9770 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: feedline-broker
spec:
  serviceName: feedline-broker
  replicas: 1
  selector:
    matchLabels: { app: feedline-broker }
  template:
    metadata:
      labels: { app: feedline-broker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9770" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: broker
          image: feedline:0.1.0
          args:
            - broker
            - --bind=0.0.0.0:7700
            - --data-port=7701
            - --store-port=7702
            - --metrics=0.0.0.0:9770
            - --state=/var/lib/feedline/state
          env:
            - { name: FEEDLINE_KEY_FILE, value: /etc/feedline/key }
            - { name: FEEDLINE_LOG_FORMAT, value: json }
          ports:
            - { name: control, containerPort: 7700 }
            - { name: relay, containerPort: 7701 }
            - { name: store, containerPort: 7702 }
            - { name: metrics, containerPort: 9770 }
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            initialDelaySeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/feedline }
            - { name: key, mountPath: /etc/feedline, readOnly: true }
      volumes:
        - name: key
          secret: { secretName: feedline-key, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
