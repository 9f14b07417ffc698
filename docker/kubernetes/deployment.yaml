# The image that the Dockerfile builds. Apply it with common.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 1
  # Longer than the start-up probe allows.
  progressDeadlineSeconds: 3900
  # A new pod would wait for the old one's GPU and volume.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          # Your own build, in your own registry.
          image: registry.example/vllm-up:0.1.0
          args: [Qwen/Qwen3-0.6B, --port, "8000"]
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # An hour for the download and every attempt. The other two wait for this one.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: llm-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
