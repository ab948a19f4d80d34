"""The daemons of a local worker, and the folder of a local volume."""

from pathlib import Path

from ..infras.local import folders
from ..model.errors import PoolformError
from ..model.project import home, private_folder
from .base import Difference, Existing, Properties, Resource


def _is_here(existing: Existing) -> bool:
    return existing.outputs["host"] == folders.host()


def _require_here(existing: Existing) -> None:
    if not _is_here(existing):
        raise PoolformError(f"it is on the machine {existing.outputs['host']}. Run this command there.")


def _bring(folder: Path, inputs: Properties) -> Properties:
    """Starts or stops the nodes, as the inputs ask."""
    (folders.stop_nodes if inputs["stopped"] else folders.start_nodes)(folder, inputs["nodes"])
    return {"host": folders.host(), "folder": str(folder)}


class Nodes(Resource):
    updatable = frozenset({"stopped"})

    def create(self, inputs: Properties) -> Existing:
        folder = private_folder(folders.worker_folder(inputs["mark"], inputs["key"], inputs["incarnation"]))
        return Existing(str(folder), _bring(folder, inputs))

    def read(self, existing: Existing, inputs: Properties) -> Existing:
        outputs = {key: existing.outputs[key] for key in ("host", "folder")}
        pids = folders.node_pids(Path(existing.id), inputs["nodes"])
        if _is_here(existing) and not inputs["stopped"] and None in pids:
            outputs["drift"] = f"node {pids.index(None)} has died"
        return Existing(existing.id, outputs)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        if "drift" in existing.outputs:
            return Difference(replace=frozenset({"incarnation"}))
        return super().diff(existing, old, new)

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        _require_here(existing)
        return _bring(Path(existing.id), new)

    def delete(self, existing: Existing, inputs: Properties) -> None:
        _require_here(existing)
        folders.remove(Path(existing.id), is_worker=True)


class Folder(Resource):
    updatable = frozenset({"useExisting"})

    def create(self, inputs: Properties) -> Existing:
        name = inputs["key"].removeprefix("volume.")
        path = folders.volumes_folder(inputs["mark"]) / name
        if inputs["useExisting"] and not path.exists():
            path = home() / "volumes" / name
            if not path.is_dir():
                raise PoolformError(f"use_existing is set, but there is no folder {path}. Make it, or link it there.")
        else:
            private_folder(path)
        return Existing(str(path), {"host": folders.host(), "path": str(path)})

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        return None if _is_here(existing) and not Path(existing.id).is_dir() else existing

    def delete(self, existing: Existing, inputs: Properties) -> None:
        if not inputs["useExisting"] and Path(existing.id).parent.name == inputs["mark"]:
            _require_here(existing)
            folders.remove(Path(existing.id), is_worker=False)


RESOURCES = {"Nodes": Nodes(), "Folder": Folder()}
