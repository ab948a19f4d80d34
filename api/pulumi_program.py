"""The stack's program under the plain `pulumi` command. A Pulumi project's `__main__.py` calls `main`."""

import pulumi

from ..jobs import roster
from ..model.errors import PoolformError
from ..stacks import proposal, rollout
from ..stacks.backend import Backend
from ..stacks.program import declare
from ..stacks.state import parse_state
from . import planning, writing
from .context import Context


def main(file: str | None = None) -> None:
    """Obtains the machines of a spec. Their set-up is left to `poolform apply` or the scheduler."""
    pulumi.run(lambda: _declare(file))


async def _declare(file: str | None) -> None:
    try:
        context = Context(file, pulumi.get_stack(), pulumi.log.info)
        spec = planning.read_spec(context)
        if spec.name != pulumi.get_project():
            raise PoolformError(f'Pulumi.yaml must have "name: {spec.name}", as {context.file} does.')
        state = parse_state(Backend.of(context.project).export())
        if not state.exists:
            raise PoolformError('pulumi is not using poolform\'s backend. First run: eval "$(poolform env)"')
        planning.require_own_store(context, state)
        usage = planning.usage_of(context, state, ())
        wish = planning.informed(planning.make_wish(context, spec, state, None, ()), usage)
        proposed = proposal.propose(state.desire, wish)
        if doomed := [name for name, v in proposed.intent.volumes.items() if v.leaving] + sorted(
            state.intent.volumes.keys() - proposed.intent.volumes.keys()
        ):
            raise PoolformError(f'Volume "{doomed[0]}" would go. Only "poolform apply" removes a volume.')
        disturbed = {name for name, w in proposed.intent.workers.items() if rollout.awaits_change(proposed.intent, w)}
        desire = writing.signed(context, state, proposed.with_intent(rollout.finished(proposed.intent)))
        busy = disturbed & usage.running.keys() if usage else set[str]()
        if not busy and not pulumi.runtime.is_dry_run():
            busy = set[str]() if roster.hold(context.store, disturbed, only_if_idle=True) else disturbed
            writing.keep_files(context, wish)
        if busy:
            raise PoolformError(f'{", ".join(sorted(busy))} is busy. "poolform apply" waits for its jobs first.')
    except PoolformError as error:
        raise pulumi.RunError(str(error)) from None
    await declare(desire.following(state.intent), state.version)
    if not pulumi.runtime.is_dry_run():
        writing.announce(context, desire, {}, 0, disturbed)
