# docs/kubernetes.md describes these.

# ---- These apply in place, on the GPUs that you have.

# Each name, and its settings as in baton.yaml. Two more are the chart's: `worker_group`, and `vllm: true` for GR00T.
# With none, the demo policy is served.
policies: {}
# The one at /. Needed if there are several.
defaultPolicy: ""
# `groot` and `lerobot`, with their settings as in baton.yaml.
bridges: {}

autoscaling:
  scaleUpAfterSeconds: 10
  scaleDownAfterSeconds: 600

rollout:
  # How long a replica that is being replaced goes on serving robots that have not left it.
  drainSeconds: 600
  # New replicas to start before old ones stop, as a share of all. Above 0, an update needs spare GPUs.
  surgePercent: 0

# ---- A change to any of these builds a second Ray cluster beside the first, with as many GPUs again.

image:
  # Built from the Dockerfile, and pushed where your cluster can pull it.
  repository: baton
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []

# The pod that holds the admin API, the fleet page and the bridges.
services:
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {memory: 3Gi}
  nodeSelector: {}
  tolerations: []

# A pod holds one replica, and comes and goes with it. Set a group to null to drop it.
workerGroups:
  gpu:
    # KubeRay ignores a change to this on a running cluster, so leave room. It costs nothing until it is used.
    maxPods: 32
    resources:
      requests: {cpu: 6, memory: 32Gi}
      limits: {memory: 32Gi, nvidia.com/gpu: 1}
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# How long a pod that is evicted, or a cluster that is replaced, has for its robots to leave.
podDrainSeconds: 120
logLevel: info
extraEnv: []

# Downloads and compiled kernels. Without a claim each pod has its own, and loses it.
modelCache:
  existingClaim: ""
  create: false
  size: 100Gi
  storageClass: ""  # it must allow ReadWriteMany

secrets:
  # Without one, the chart generates its secrets and keeps them through upgrades.
  existing: ""
hub:
  token: ""
  existingSecret: ""  # with the key `token`

redis:
  # Ray keeps its own state there too, so that workers outlive the head pod.
  holdsRayState: true
  external:
    # With a host, the chart runs no Redis. It must be standalone, 7.2 or newer, with `appendonly yes`.
    host: ""
    port: 6379
    tls: true
    passwordSecret: ""  # with the key `password`
    caSecret: ""  # with the key `ca.crt`, for a private authority
  # ---- The rest apply in place again.
  image: redis:8-alpine
  size: 8Gi
  storageClass: ""
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}

vllm:
  image: vllm/vllm-openai:v0.36.0
  extraArgs: []
  resources:
    requests: {cpu: 6, memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

service:
  type: ClusterIP
  bridgesType: ClusterIP

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  socketTimeoutSeconds: 3600
  annotations: {}

networkPolicy:
  enabled: true
  # Peers that may reach the service and the bridges, which ask for keys. With none, anyone may.
  clients: []
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

disruptionBudgets: true

monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}  # those that your Prometheus selects by
