import os

from poolform.worker.agent import Agent
from poolform.worker.layout import SETUP, NodeFolder, write_json


def test_a_new_agent_clears_away_only_folders_that_have_no_state(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLFORM_BASE_ENVIRONMENT", "{}")
    node = NodeFolder(tmp_path)
    write_json(node.launch, {"home": None})
    os.mkfifo(node.events)
    for id in (SETUP, "running", "half-deleted"):
        node.attempt(id).path.mkdir(parents=True)
        node.attempt(id).log.write_text("output")
    node.attempt("running").write({"phase": "run", "nodes": [0]})

    os.close(Agent(str(tmp_path)).fileno())
    assert sorted(os.listdir(node.attempts)) == ["running", SETUP]
