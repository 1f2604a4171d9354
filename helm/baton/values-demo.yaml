# The bundled policy, on CPUs.
policies:
  demo:
    checkpoint: demo
    device: cpu
    threads: 1
workerGroups:
  gpu: null
  cpu:
    maxPods: 8
    resources:
      requests: {cpu: 2, memory: 4Gi}
      limits: {memory: 4Gi}
