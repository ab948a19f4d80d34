name: clouds
gcp: {project: acme-ml}
nebius: {project: project-e00example}
kubernetes: {namespace: ml}
volumes:
  disk: {infra: gcp/us-central1/us-central1-a, size: 200GB}
  network: {infra: runpod/EU-RO-1, size: 100GB}
  claim: {infra: kubernetes, size: 500Gi}
  home: {infra: nebius/eu-north1, size: 200GB}
  bucket: {source: gs://acme-checkpoints}
pools:
  vm:
    infra: gcp/us-central1
    provisioning: spot
    resources: {accelerators: L4, ports: 8080}
    volumes: {/data: disk, /checkpoints: bucket}
  group:
    infra: gcp/us-central1/us-central1-a
    workers: {max: 1, idle: 30m}
    nodes: 2
    provisioning: flex-start
    resources: {accelerators: H100:8, disk_size: 500GB}
    gcp: {run_duration: 24h}
  tpu:
    infra: gcp/us-west4/us-west4-a
    resources: {accelerators: tpu-v5litepod-16}
  pod:
    infra: runpod/EU-RO-1
    resources: {accelerators: RTX4090}
    volumes: {/data: network}
  pods:
    infra: kubernetes
    nodes: 2
    resources: {accelerators: H100:8, cpus: 96, memory: 1000Gi}
  one-pod:
    infra: kubernetes
    resources: {cpus: 500m}
    volumes: {/data: claim}
  machine:
    infra: nebius/eu-north1
    workers: {max: 1}
    resources: {accelerators: H100}
    volumes: {/data: home}
  lab:
    infra: ssh
    ssh: {hosts: [gpu1]}
