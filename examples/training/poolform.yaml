# poolform apply && poolform run job.yaml
# To see it recover, kill a node's pid from `poolform status --json` while it runs.
name: training-example

volumes:
  checkpoints: {infra: local}

pools:
  train:
    infra: local
    nodes: 2
    resources: {cpus: 1}
    volumes: {~/checkpoints: checkpoints}
