# docs/kubernetes.md explains these values, and presets/ has starting points.

image:
  # Required. No image is published: build one from deploy/ and push it to your own registry.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required. A hub id, which may end in a GGUF tag such as :Q4_K_M, or a path that every pod has.
model: ""
# A commit, branch or tag. Unless it is a commit, the release keeps the one that it first finds.
revision: ""
# A LoRA adapter from PEFT to merge into the model: a hub id, or a folder that every pod has.
lora: ""
loraRevision: ""
# A hub id, a path, mtp, lookup, self or none. auto is mtp if the model has a head, else lookup.
draft: auto
draftRevision: ""
# cpu, or cuda for a rank on each GPU of one pod. See presets/gpu.yaml.
device: cpu
logFormat: json
# More flags for `truedraft serve`, as in [--quantize, int8].
extraArgs: []

# Independent servers behind the Service. With two or more, an upgrade leaves some serving.
servers: 1
# Pods in each server: its own, and workers.
hostsPerServer: 1
# Copies of the model in each server.
replicasPerServer: 1
# Ranks in each replica. auto gives a rank to each NUMA node, or to each GPU.
tp: auto

# Of each pod. The KV cache is sized within the memory limit.
# Without requests, Kubernetes requests the limits, and the pod is Guaranteed.
resources:
  limits:
    cpu: 4
    memory: 16Gi
# The size of /dev/shm. What is used of it counts toward the memory limit.
sharedMemory: 1Gi

# Downloaded models, at /cache.
cache:
  # A claim for each pod. false downloads again whenever a pod is replaced.
  persistent: true
  size: 50Gi
  # Default: the cluster's.
  storageClass: ""
  # One claim that all pods share, in place of the above.
  existingClaim: ""

# The names of Secrets in the release's namespace.
secrets:
  # With `api-key`, which has a key on each line. Default: the chart makes one, and keeps it.
  apiKey: ""
  # With `tls.crt` and `tls.key`, for both ports.
  tls: ""
  # With `token`, for gated and private models.
  hubToken: ""
  # With `auth_token`. Default: the chart makes one, and keeps it across upgrades.
  rayToken: ""

# true makes no API key, so that whoever reaches the Service may use it.
allowUnauthenticated: false

# How long open requests may go on when a server is told to stop.
drainSeconds: 30

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

networkPolicy:
  # Only the release's own pods may then reach Ray and the ranks.
  enabled: true
  # NetworkPolicy peers that may reach gRPC and HTTP, Prometheus included. Default: all.
  clients: []

disruptionBudget:
  enabled: true
  # Servers that evictions may take down at once. 0 blocks the draining of their nodes.
  maxUnavailable: 1

monitoring:
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 15s
    # The Prometheus Operator's tlsConfig. Required with secrets.tls.
    tlsConfig: {}
  prometheusRule:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

kuberay:
  # A RayCluster in place of the StatefulSets.
  enabled: false
  # The front door then has a container of its own, beside the head and its ranks.
  frontDoorResources:
    limits:
      cpu: 2
      memory: 4Gi

# These go into every pod as they are.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
nodeSelector: {}
tolerations: []
# Default: the release's pods prefer different nodes.
affinity: {}
priorityClassName: ""
runtimeClassName: ""
serviceAccountName: ""
