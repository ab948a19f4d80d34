# Three tasks under one job id. Each may get another worker, so they pass files through the volume.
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
