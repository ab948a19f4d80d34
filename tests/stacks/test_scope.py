import dataclasses

from poolform.stacks.scope import omitted, targets
from poolform.stacks.state import State, dependents, receipts
from tests.cost.intents import desire

WANTED = desire("pools: {a: {infra: gcp, workers: 4}, b: {infra: gcp, workers: 2}}")
BUILT = State(WANTED, built=receipts(WANTED.intent))


def test_a_targeted_update_declares_its_targets_and_one_worker_of_each_kind():
    assert omitted(BUILT, WANTED.intent, ["a-1", "a-9", "volume.data"]) == {"a-0", "a-2", "b-0"}


def test_it_declares_workers_that_depend_on_others_or_are_unfinished():
    built = {key: receipt for key, receipt in BUILT.built.items() if key != "a-2"}
    state = dataclasses.replace(BUILT, built=built, dependents=frozenset({"a-0"}))
    assert omitted(state, WANTED.intent, []) == {"a-1", "b-0"}


def test_a_dependent_that_is_no_longer_wanted_is_always_a_target():
    state = dataclasses.replace(BUILT, dependents=frozenset({"a-0", "a-7"}))
    assert targets(state, WANTED.intent, ["b-0"]) == {"b-0", "a-7"}


def test_dependents_are_found_by_dependency_and_by_provider():
    def urn(name, type="x:y:Z"):
        return f"urn:pulumi:dev::test::{type}::{name}"

    resources = [
        {"urn": urn("a-0/vms"), "dependencies": [urn("volume.data/disk")]},
        {"urn": urn("a-1/set"), "provider": urn("support.kubernetes/lab", "pulumi:providers:kubernetes") + "::id"},
        {"urn": urn("a-2/pod"), "provider": urn("default", "pulumi:providers:poolform") + "::id"},
        {"urn": urn("a-2/receipt"), "dependencies": [urn("a-2/pod")]},
        {"urn": urn("support.gcp/ssh"), "dependencies": [urn("support.gcp")]},
    ]
    assert dependents(resources) == {"a-0", "a-1"}
