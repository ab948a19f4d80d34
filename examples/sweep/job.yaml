name: sweep
workdir: .
resources: {cpus: 500m}     # two trials share a worker
run: python trial.py
