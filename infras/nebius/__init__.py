"""`infra: nebius`: each node is a VM, reached over SSH. It needs the extra `nebius`."""

import importlib.util

from ...model.errors import PoolformError

if importlib.util.find_spec("nebius") is None:
    raise PoolformError("Nebius needs its SDK. Install it with: pip install 'poolform[nebius]'")

from .infra import NebiusInfra

INFRA = NebiusInfra
