# The pool of inference/, sweep/, pipeline/ and python/. Commands find this file from the folders below it.
name: examples

volumes:
  results: {infra: local}

pools:
  batch:
    infra: local
    workers: {min: 0, max: 2, idle: 1m}
    resources: {cpus: 1}
    volumes: {~/results: results}
