"""The way to a node on another machine, shared by every infra but `local`: SSH, the bootstrap and containers."""
