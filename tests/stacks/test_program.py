from poolform.stacks.program import needed_for
from tests.cost.intents import desire


def test_a_targeted_update_declares_its_targets_and_one_worker_of_each_kind():
    intent = desire("pools: {a: {infra: gcp, workers: 5}, b: {infra: gcp, workers: 5}}").intent
    assert needed_for(intent, ["a-1", "a-9", "volume.data"]) == {"a-1", "a-4", "b-4"}
