# One model over two machines, by vLLM's --nnodes. When either pod's vLLM ends, the other's
# launcher ends too, and both start again.
apiVersion: v1
kind: Service
metadata:
  name: llm-nodes
spec:
  clusterIP: None
  # The pods have to find each other before they are ready.
  publishNotReadyAddresses: true
  selector: {app: llm-nodes}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {statefulset.kubernetes.io/pod-name: llm-nodes-0}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: llm-nodes
spec:
  replicas: 2
  serviceName: llm-nodes
  podManagementPolicy: Parallel
  # Nodes have to match, so delete both pods after a change.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: llm-nodes}
  template:
    metadata:
      labels: {app: llm-nodes}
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
          command: [sh, -c, '[ "$RANK" = 0 ] || set -- "$@" --headless; exec vllm-up "$@"', sh]
          args:
            - Qwen/Qwen3-0.6B
            - --pipeline-parallel-size=2
            - --nnodes=2
            - --node-rank=$(RANK)
            - --master-addr=llm-nodes-0.llm-nodes
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: HOME, value: /tmp}
            - {name: VLLMUP_STATUS_PORT, value: "8001"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 8001}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
