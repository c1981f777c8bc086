# vLLM with `stallscope monitor` as a sidecar. Kubernetes restarts vLLM when /healthz fails, which
# happens only after the evidence is saved. docs/monitor.md describes the stallscope image.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  # The monitor reads the server's stacks and probe through /proc.
  shareProcessNamespace: true
  volumes:
    - name: probe
      emptyDir: {}
    # It survives container restarts. Use a persistent volume to keep incidents beyond the pod.
    - name: incidents
      emptyDir: {sizeLimit: 1Gi}
  initContainers:
    - name: install-probe
      image: stallscope
      command: [stallscope, probe, /probe]
      volumeMounts:
        - {name: probe, mountPath: /probe}
    - name: monitor
      image: stallscope
      restartPolicy: Always
      command: [stallscope, monitor, --url, "http://127.0.0.1:8000"]
      # The kubelet connects to the pod's address, so loopback would not do.
      args: [--listen, "0.0.0.0:9400", --out, /incidents/run]
      env:
        # Gives NVML without allocating a GPU. Only the server's own GPUs are sampled.
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
        - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
      securityContext:
        capabilities: {add: [SYS_PTRACE]}
      resources:
        requests: {cpu: 50m, memory: 150Mi}
      volumeMounts:
        - {name: incidents, mountPath: /incidents}
  containers:
    - name: vllm
      image: vllm/vllm-openai
      args: [--model, Qwen/Qwen3-8B]
      env:
        - {name: PYTHONPATH, value: /probe}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: probe, mountPath: /probe, readOnly: true}
      livenessProbe:
        httpGet: {path: /healthz, port: 9400}
        periodSeconds: 5
        # 30 s, so that neither a restart of the sidecar nor a brief stall restarts vLLM.
        failureThreshold: 6
