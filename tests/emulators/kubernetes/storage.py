"""A storage driver whose volumes are folders. The real controllers do the binding."""

import contextlib
import shutil

import httpx

PROVISIONER = "test.poolform/folders"


def create_default_class(plane):
    """Like most clouds' default, it binds a claim only when a pod uses it."""
    metadata = {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    body = {"provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": True}
    plane.post("/apis/storage.k8s.io/v1/storageclasses", {"metadata": metadata, **body})


def provision(plane, root):
    """Makes, grows and deletes the volume of each claim, until the control plane ends."""
    for event, claim in plane.follow("/api/v1/persistentvolumeclaims"):
        metadata, spec, status = claim["metadata"], claim["spec"], claim["status"]
        name, size = f"pvc-{metadata['uid']}", spec["resources"]["requests"]
        with contextlib.suppress(httpx.HTTPError):
            if event == "DELETED":
                plane.api.delete(f"/api/v1/persistentvolumes/{name}")
                shutil.rmtree(root / name, ignore_errors=True)
            elif status["phase"] == "Bound" and status["capacity"] != size:
                path = f"/api/v1/namespaces/{metadata['namespace']}/persistentvolumeclaims/{metadata['name']}"
                plane.patch(f"/api/v1/persistentvolumes/{name}", {"spec": {"capacity": size}})
                plane.patch(f"{path}/status", {"status": {"capacity": size}})
            elif "volume.kubernetes.io/selected-node" in metadata.get("annotations", {}) and not (root / name).exists():
                (root / name).mkdir(parents=True)
                volume = {
                    "capacity": size,
                    "accessModes": spec["accessModes"],
                    "storageClassName": spec["storageClassName"],
                    "hostPath": {"path": str(root / name)},
                    "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
                }
                plane.post("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
