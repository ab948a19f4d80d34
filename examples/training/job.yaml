name: circle
num_nodes: 2
workdir: .
envs:
  CHECKPOINTS: ~/checkpoints
run: python train.py
