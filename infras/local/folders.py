"""Where local workers and volumes lie, under POOLFORM_HOME."""

import socket
from pathlib import Path

from ...model.project import home
from ...worker import control
from ...worker.files import remove_tree


def host() -> str:
    # A Mac's name changes its domain with the network.
    return socket.gethostname().partition(".")[0]


def workers_folder(mark: str) -> Path:
    return home() / "workers" / mark


def worker_folder(mark: str, key: str, incarnation: int) -> Path:
    return workers_folder(mark) / f"{key}.{incarnation}"


def volumes_folder(mark: str) -> Path:
    return home() / "volumes" / mark


def node_roots(folder: Path, nodes: int) -> list[Path]:
    return [folder / f"node{rank}" for rank in range(nodes)]


def remove_worker(folder: Path) -> None:
    for root in folder.glob("node*"):
        control.halt(root)
    remove_tree(folder)
