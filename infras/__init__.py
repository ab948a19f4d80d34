"""One package for each infra, behind the interface in `base`."""
