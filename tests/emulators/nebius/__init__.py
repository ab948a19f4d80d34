"""Nebius for tests: a gRPC server that the real SDK talks to over TLS, whose VMs are fake machines."""
