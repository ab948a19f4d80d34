# Three tasks under one job id. Each may get another worker, and starts with the files that the last wrote.
name: kepler
---
name: prepare
workdir: .
resources: {cpus: 500m}
run: python kepler.py prepare
---
name: fit
workdir: .
run: python kepler.py fit
---
name: evaluate
workdir: .
resources: {cpus: 500m}
run: python kepler.py evaluate
