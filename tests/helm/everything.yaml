# Turns on what the presets leave off, for `make lint` and the tests.
image:
  repository: registry.example.com:5000/truedraft
  pullSecrets: [registry]
model: example/target
revision: main
draft: example/drafter
draftRevision: main
lora: example/adapter
loraRevision: v2
extraArgs: [--kv-cache-tokens, 2000000]
servers: 2
hostsPerServer: 3
replicasPerServer: 3
cache:
  storageClass: fast
secrets:
  apiKey: api-key
  tls: tls
  hubToken: hub-token
service:
  type: LoadBalancer
  annotations: {example.com/internal: "true"}
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
monitoring:
  serviceMonitor:
    enabled: true
    labels: {release: prometheus}
    tlsConfig:
      serverName: truedraft.example.com
  prometheusRule:
    enabled: true
  dashboard:
    enabled: true
extraEnv:
  - {name: TRUEDRAFT_ISA, value: portable}
extraVolumes:
  - name: templates
    configMap: {name: templates}
extraVolumeMounts:
  - {name: templates, mountPath: /templates}
podLabels: {team: inference}
podAnnotations: {example.com/owner: inference}
nodeSelector: {kubernetes.io/arch: amd64}
