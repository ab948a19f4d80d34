name: inference
workdir: .
envs: {IMAGES: 20000}
run: python classify.py
