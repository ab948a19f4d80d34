"""POOLFORM_TEST_NEBIUS_PROJECT=ID adds a run on two small VMs in that project, which must hold no other stack."""

import asyncio
import os

import pytest

from poolform.infras.nebius.client import DISK, GPU_CLUSTER, INSTANCE, SECURITY_GROUP, Client
from poolform.model.infras.nebius.names import KEY_LABEL, MARK_LABEL
from tests.contract import Subject, check_contract
from tests.emulators.nebius.cloud import PROJECT

pytestmark = pytest.mark.slow


def subject(project_id):
    async def ledger():
        async with Client(project_id) as client:
            listings = [await client.all(kind) for kind in (INSTANCE, DISK, GPU_CLUSTER, SECURITY_GROUP)]
        return {thing.metadata.id for things in listings for thing in things if MARK_LABEL in thing.metadata.labels}

    async def lose(worker):
        async with Client(project_id) as client:
            (vm,) = [vm for vm in await client.all(INSTANCE) if vm.metadata.labels.get(KEY_LABEL) == worker.name]
            await client.switch(vm, on=False)

    return Subject(
        pool={"infra": "nebius"},
        top_level={"nebius": {"project": project_id}},
        ledger=lambda: asyncio.run(ledger()),
        lose=lambda worker: asyncio.run(lose(worker)),
    )


def test_nebius_keeps_the_contract(nebius, project, monkeypatch):
    check_contract(project, subject(PROJECT), monkeypatch)
    assert nebius.ledger() == []


if REAL_PROJECT := os.environ.get("POOLFORM_TEST_NEBIUS_PROJECT"):

    @pytest.mark.timeout(3600)
    def test_a_real_project_keeps_the_contract(project, monkeypatch):
        check_contract(project, subject(REAL_PROJECT), monkeypatch)
