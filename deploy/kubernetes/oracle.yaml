# Needs the secrets zoracle-tls and zoracle-ledger, and a volume claim zoracle-models that holds model.onnx.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zoracle
spec:
  replicas: 2 # as in oracle.toml
  selector:
    matchLabels: {app: zoracle}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU
  template:
    metadata:
      labels: {app: zoracle}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # more than drain_seconds
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: oracle
          image: zoracle
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: zoracle-ledger, key: password}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1} # leave the GPU out to run on CPUs
          # The kubelet's gRPC probe cannot speak TLS. The port opens only once the models are loaded.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            tcpSocket: {port: grpc}
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/zoracle, readOnly: true}
            - {name: tls, mountPath: /run/zoracle-tls, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: zoracle-config}
        - name: tls
          secret: {secretName: zoracle-tls, defaultMode: 288} # 0440
        - name: models
          persistentVolumeClaim: {claimName: zoracle-models, readOnly: true}
        - name: scratch
          emptyDir: {}
---
# Headless, so that its name resolves to every pod: a cluster IP would pin each client to one.
apiVersion: v1
kind: Service
metadata:
  name: zoracle
spec:
  clusterIP: None
  selector: {app: zoracle}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: zoracle
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: zoracle}
