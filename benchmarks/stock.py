"""The Automation API as it comes, on resources that do nothing: `stock.py seed|plan|apply COUNT ENGINE`."""

import asyncio
import sys
from pathlib import Path

import pulumi
from pulumi import automation

verb, count, engine = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])


def program():
    return [pulumi.CustomResource("poolform:index:Receipt", f"r{n}", {"number": n}) for n in range(count)]


async def quick_program():
    await asyncio.gather(*(resource.urn.future() for resource in program()))


options = automation.LocalWorkspaceOptions(
    work_dir=".", pulumi_command=automation.PulumiCommand(root=str(engine.parent.parent))
)
stack = automation.create_or_select_stack("dev", "stock", program, opts=options)
if verb == "seed":
    stack.up(program=quick_program, parallel=64)
elif verb == "plan":
    assert set(stack.preview(refresh=True).change_summary) == {"same"}
else:
    assert stack.up(refresh=True).summary.resource_changes["create"] == 1
