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
      securityContext:
        # vLLM's own image has this user. These settings meet PodSecurity `restricted`.
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 2000
        # Else each mount makes the compiled code writable by the group, and it is not used.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          # Your own build, in your own registry.
          image: registry.example/vllm-up:0.2.0
          args: [Qwen/Qwen3-0.6B, --port, "8000"]
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: HOME, value: /tmp}
            - {name: VLLMUP_STATUS_PORT, value: "8001"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 8001}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 1}
          # An hour for the download and every attempt. The other two wait for this one.
          startupProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 720
          # This fails while a hang is suspected. The launcher itself ends one that lasts.
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /livez, port: status}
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
