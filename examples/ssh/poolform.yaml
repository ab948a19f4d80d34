# Four machines that you can already log in to, as two workers of two nodes.
name: lab

volumes:
  datasets:
    infra: ssh
    use_existing: true
    ssh: {path: /nfs/datasets}

pools:
  lab:
    infra: ssh
    workers: 2
    nodes: 2
    ssh:
      hosts: [gpu1, gpu2, ubuntu@10.0.0.5, "ubuntu@10.0.0.6:2222"]
    resources: {accelerators: A100:4}
    volumes: {~/datasets: datasets}
    setup: pip install torch
