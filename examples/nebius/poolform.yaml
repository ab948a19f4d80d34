name: on-nebius
default_pool: dev

nebius: {project: "${NEBIUS_PROJECT_ID:-project-e00example}"}

volumes:
  home: {infra: nebius/eu-north1, size: 200GB}

pools:
  dev:
    infra: nebius/eu-north1
    provisioning: [spot, on-demand]
    resources: {accelerators: H100}
    volumes: {/data: home}
  # Two VMs on one InfiniBand fabric.
  train:
    infra: nebius/eu-north1
    workers: {min: 0, max: 1}
    nodes: 2
    resources: {accelerators: H100:8, network_tier: best, disk_size: 1TB}
  # The same on a managed Kubernetes cluster whose node group has a GPU cluster.
  train-pods:
    infra: kubernetes
    workers: {min: 0, max: 1}
    nodes: 2
    resources: {accelerators: H100:8, cpus: 112, memory: 1200Gi, network_tier: best}
    kubernetes: {platform: nebius}
