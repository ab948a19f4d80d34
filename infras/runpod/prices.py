"""RunPod's list prices, from its catalogue."""

from .client import client


def fetch() -> dict[str, float]:
    """Dollars an hour for one GPU, by "CLOUD/ID", and for one vCPU, by its flavour."""
    gpus, cpus = (client().call("GET", f"/catalog/{kind}")[kind] for kind in ("gpus", "cpus"))
    rates = {f"{cloud}/{gpu['id']}": rate for gpu in gpus for cloud, rate in (gpu.get("price") or {}).items()}
    rates |= {cpu["id"]: (cpu.get("price") or {}).get("securePerVcpu") for cpu in cpus}
    # What a cloud does not sell has a price of 0, or none.
    return {key: rate for key, rate in rates.items() if rate}
