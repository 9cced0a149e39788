# One replica with a rank on each of two GPUs. It needs an image from deploy/Dockerfile.cuda.
# The GPU back end has not run on several GPUs: docs/hardware.md says how to check it first.
device: cuda
tp: auto
resources:
  limits:
    cpu: 16
    memory: 64Gi
    nvidia.com/gpu: 2
sharedMemory: 8Gi
cache:
  size: 300Gi
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
