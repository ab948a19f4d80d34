"""A Kubernetes for tests: the real control plane, with stand-ins for the kubelet, the storage and Pulumi's plugin."""
