# The cache volume and the Service, for either Deployment.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llm-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  # Not `vllm`: other pods would then be given a VLLM_PORT, which vLLM refuses.
  name: llm
spec:
  selector: {app: llm}
  ports:
    - {name: http, port: 8000, targetPort: http}
