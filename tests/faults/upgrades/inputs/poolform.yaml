name: test
volumes:
  scratch: {infra: local}
pools:
  dev:
    infra: local
    resources: {cpus: 2, memory: 1Gi, accelerators: L4:2}
    local: {simulate_accelerators: true}
    setup: echo set up
    workdir: code
    envs: {BATCH_SIZE: 64}
    secrets: [POOL_TOKEN]
    volumes: {~/scratch: scratch}
