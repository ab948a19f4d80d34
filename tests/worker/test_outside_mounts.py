import json

import pytest

from poolform.worker import outside_mounts
from poolform.worker.files import Blobs
from poolform.worker.layout import NodeFolder


@pytest.fixture
def node(tmp_path):
    node = NodeFolder(tmp_path / "node")
    node.blobs.mkdir(parents=True)
    Blobs(node.blobs).put("text", b"the job's")
    Blobs(node.blobs).put(
        "folder", json.dumps({"": {}, "a": {"chunks": ["text"]}, "b/c": {"chunks": ["text"]}}).encode()
    )
    return node


def attach(node, id, target):
    (attempt := node.attempt(id)).home.mkdir(parents=True)
    attempt.write({"phase": "run", "nodes": [0]})
    outside_mounts.attach(node, attempt, {str(target): "folder"})
    return attempt


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_the_last_job_removes_a_mount_and_puts_back_what_it_covered(node, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a").write_text("the pool's")
    first, second = attach(node, "first", data), attach(node, "second", data)
    outside_mounts.release(node, first)
    assert (data / "a").read_text() == "the job's"
    (data / "b/c").write_text("changed")
    outside_mounts.release(node, second)
    assert contents(data) == {"a": "the pool's"}
    assert (second.home / "outside" / (data / "b/c").relative_to("/")).read_text() == "changed"


def test_what_a_lost_job_mounted_goes_before_the_next_mounts_anything(node, tmp_path):
    attach(node, "lost", tmp_path / "new/data").write({"phase": "ended", "nodes": [0]})
    attach(node, "next", tmp_path / "other")
    assert not (tmp_path / "new").exists()
