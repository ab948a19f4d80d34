name: on-kubernetes
default_pool: prep

kubernetes: {namespace: ml}

volumes:
  datasets:
    infra: kubernetes
    size: 500Gi
    kubernetes: {access_mode: ReadWriteMany, storage_class: standard-rwx}

pools:
  prep:
    infra: kubernetes
    workers: 2
    resources: {cpus: 500m, memory: 2Gi}
    volumes: {/data: datasets}
  train:
    infra: kubernetes
    workers: {min: 0, max: 2}
    nodes: 2
    resources:
      accelerators: H100:8
      cpus: 96
      memory: 1000Gi
      image_id: docker:nvcr.io/nvidia/pytorch:25.06-py3
    volumes: {/data: datasets}
    kubernetes:
      queue: research
      pod_config:
        spec: {priorityClassName: training}
