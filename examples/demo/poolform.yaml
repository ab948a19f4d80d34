name: demo

volumes:
  results: {infra: local}

pools:
  dev:
    infra: local
    workers: 2
    resources: {cpus: 1}
    workdir: code
    envs: {LIMIT: 20000000}
    volumes: {~/results: results}
