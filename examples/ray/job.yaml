# With no resources, a job has the whole worker, and ray.init() finds all its nodes.
name: pi
workdir: .
run: python pi.py
