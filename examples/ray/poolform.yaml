# poolform apply && poolform run job.yaml
name: ray-example

pools:
  dev:
    infra: local
    nodes: 2
    resources: {cpus: 2}
