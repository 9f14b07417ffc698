# A stock image of vLLM, into which an init container copies the launcher. Apply it with common.yaml.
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
      initContainers:
        - name: launcher
          # Your own build. BASE_IMAGE=python:3.12-slim makes it small.
          image: registry.example/vllm-up:0.1.0
          command: [cp, -RP, /opt/vllm-up/bin/., /launcher]
          volumeMounts:
            - {name: launcher, mountPath: /launcher}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [/opt/vllm-up/bin/vllm-up]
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
            - {name: launcher, mountPath: /opt/vllm-up/bin, readOnly: true}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: llm-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: launcher
          emptyDir: {}
