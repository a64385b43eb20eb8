# One server, with no backups. To bill from it, back it up or use a managed database.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zoracle-postgres
spec:
  serviceName: zoracle-postgres
  replicas: 1
  selector:
    matchLabels: {app: zoracle-postgres}
  template:
    metadata:
      labels: {app: zoracle-postgres}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: postgres:17
          ports:
            - {name: postgres, containerPort: 5432}
          env:
            - {name: POSTGRES_USER, value: zoracle}
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: zoracle-ledger, key: password}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=zoracle]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: zoracle-postgres
spec:
  clusterIP: None
  selector: {app: zoracle-postgres}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
# Whoever can write to the ledger can make keys.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: zoracle-postgres
spec:
  podSelector:
    matchLabels: {app: zoracle-postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: zoracle}
      ports:
        - {port: 5432}
