"""The Python environment that `setup` and jobs use: their own to change, with Ray, pip and uv lent by ours."""

import importlib.metadata
import shlex
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

# Without these, Ray reports usage even when told not to, and asks a public DNS server for its own address.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_USAGE_STATS_PROMPT_ENABLED": "0",
}

# `conda activate` works only as a function of the shell, which this one becomes at its first use.
CONDA_FUNCTION = (
    "declare -F conda >/dev/null || conda() { local base; base=$(command conda info --base) || return; "
    'unset -f conda; . "$base/etc/profile.d/conda.sh"; conda "$@"; }'
)


def quieten_ray(home: Path) -> None:
    """Where Ray finds this file, it does not probe the clouds' metadata servers."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def job_variables(base: dict[str, str], folder: Path, prefer_image_python: bool) -> dict[str, str]:
    """`base`, with the environment in `folder` on the path."""
    env = {"PYTHONUNBUFFERED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"} | base
    # uv should trust what the machine trusts, but a bare image may have no certificates.
    if Path("/etc/ssl/certs/ca-certificates.crt").exists():
        env.setdefault("UV_SYSTEM_CERTS", "1")
    # Last, so that the machine's own conda wins.
    env["PATH"] += f":{folder}/fallback"
    if prefer_image_python:
        return env | {"PATH": f"{env['PATH']}:{folder}/bin"}
    return env | {"PATH": f"{folder}/bin:{env['PATH']}", "VIRTUAL_ENV": str(folder)}


def is_built(folder: Path) -> bool:
    return (folder / "built-from").exists()


def build(folder: Path) -> None:
    """Takes milliseconds and needs no network. What the user has installed is kept."""
    stamp = folder / "built-from"
    source = f"{sys.executable} {importlib.metadata.version('ray')}"
    if stamp.exists() and stamp.read_text() == source:
        return
    import uv

    venv.EnvBuilder(symlinks=True).create(folder)
    # Outside the environment, so that pip installs over these and never uninstalls them.
    lent = folder.with_name("lent-packages")
    shutil.rmtree(lent, ignore_errors=True)
    lent.mkdir()
    for name, source_path in _top_level_paths(["ray", "pip"]).items():
        (lent / name).symlink_to(source_path)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "lent-packages.pth").write_text(f"{lent}\n")

    python = shlex.quote(str(folder / "bin/python"))
    tools = str(Path(__file__).with_name("tools.py"))
    commands = {
        "bin/pip": f"{python} -m pip",
        "bin/pip3": f"{python} -m pip",
        "bin/ray": f"{python} -m ray.scripts.scripts",
        "bin/uv": shlex.quote(uv.find_uv_bin()),
        "fallback/conda": shlex.join([sys.executable, "-I", tools, "run", str(folder.parent), "conda"]),
    }
    (folder / "fallback").mkdir(exist_ok=True)
    for name, command in commands.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    stamp.write_text(source)


def _top_level_paths(distributions: list[str]) -> dict[str, Path]:
    """The entries of site-packages that these distributions and their requirements own."""
    from packaging.requirements import Requirement

    paths: dict[str, Path] = {}
    for name in distributions:
        distribution = importlib.metadata.distribution(name)
        for line in (distribution.read_text("RECORD") or "").splitlines():
            top = line.partition(",")[0].partition("/")[0]
            if top not in paths and top not in ("..", "__pycache__", "bin"):
                paths[top] = Path(str(distribution.locate_file(top)))
        for requirement in map(Requirement, distribution.requires or ()):
            needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if needed and requirement.name not in distributions:
                distributions.append(requirement.name)
    # Namespace packages such as `google` hold other distributions too, which come along.
    return paths
