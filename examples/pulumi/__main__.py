"""A pool, and a resource of our own that depends on it: a file that lists its workers' folders."""

from pathlib import Path

import pulumi
from pulumi import dynamic

from poolform.components import Pool


class FileProvider(dynamic.ResourceProvider):
    def create(self, props):
        Path(props["path"]).write_text(props["text"])
        return dynamic.CreateResult(props["path"], props)

    def update(self, _id, _olds, news):
        return dynamic.UpdateResult(self.create(news).outs)

    def delete(self, _id, props):
        Path(props["path"]).unlink(missing_ok=True)


class File(dynamic.Resource):
    def __init__(self, name, path, text):
        super().__init__(FileProvider(), name, {"path": str(Path(path).absolute()), "text": text})


pool = Pool("lab", {"infra": "local", "workers": 2}, secret=pulumi.Config().require("poolSecret"))
folders = pulumi.Output.all(*(worker.folder for worker in pool.workers))

text = folders.apply(lambda found: "".join(f"{folder}\n" for folder in found))
File("inventory", "inventory.txt", text)
pulumi.export("folders", folders)
