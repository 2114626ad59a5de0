# Two Stoker servers that are upgraded in turn. Unverified: it has not been run on a cluster.
# It needs the Dockerfile's image, and the keys:
#   kubectl create secret generic stoker-keys --from-file=keys
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker
spec:
  replicas: 2
  strategy:
    # A new pod is ready before an old one stops. With no spare GPU, swap the two numbers.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: stoker}
  template:
    metadata:
      labels: {app: stoker}
    spec:
      terminationGracePeriodSeconds: 30  # --shutdown-timeout, and 5 s to exit.
      containers:
        - name: stoker
          image: stoker
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --api-key-file=/etc/stoker/keys
            - --log-format=json
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 2
          volumeMounts:
            # No subPath: Kubernetes never updates a file that is mounted with one.
            - {name: keys, mountPath: /etc/stoker, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: stoker-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
spec:
  selector: {app: stoker}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: stoker}
