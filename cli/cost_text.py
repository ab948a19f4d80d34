"""Costs for people to read."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..api.overview import PoolStatus
    from ..stacks.cost import Cost, Estimate, PoolCost


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def _hourly(cost: "Estimate | PoolCost") -> str:
    if cost.least == cost.most and cost.most is not None:
        return dollars(cost.hourly)
    return dollars(cost.hourly) + f" ({dollars(cost.least)} to {dollars(cost.most)})" * (cost.least is not None)


def is_free(cost: "Cost") -> bool:
    return all(side.hourly == side.most == side.monthly_storage == 0 for side in (cost.before, cost.after))


def cost_lines(cost: "Cost") -> Iterator[str]:
    before, after = cost.before, cost.after
    budget = "" if cost.budget is None else f" The budget is {dollars(cost.budget)}."
    yield f"Cost: {_hourly(before)} -> {_hourly(after)} an hour.{budget}"
    paid = [pool for pool in after.pools if pool.most != 0]
    for pool in paid:
        tried = ", ".join(f"{candidate.offer} at {dollars(candidate.hourly)}" for candidate in pool.candidates)
        more = pool.candidate_count - len(pool.candidates)
        order = "tries " * (pool.candidate_count > 1) + tried + f", and {more} more" * bool(more)
        yield f"  {pool.name}: {_hourly(pool)}; {order}"
    if before.monthly_storage != 0 or after.monthly_storage != 0:
        yield f"Volumes: {dollars(before.monthly_storage)} -> {dollars(after.monthly_storage)} a month."
    if cost.sources:
        yield f"Prices are from {' and '.join(cost.sources)}, without boot disks, traffic or discounts."
    if unknown := ", ".join(pool.name for pool in paid if pool.most is None):
        yield f'Unknown prices in: {unknown}. Give a pool "price: DOLLARS", or run "poolform prices --refresh".'


def rate_json(pools: "Sequence[PoolStatus]") -> dict[str, float | None]:
    from ..model.prices import total

    workers = [worker for pool in pools for worker in pool.workers]
    return {"hourly": total(w.hourly_cost for w in workers), "idle_hourly": total(w.idle_hourly_cost for w in workers)}


def rate_lines(pools: "Sequence[PoolStatus]") -> Iterator[str]:
    """What is being spent now, unless that is nothing."""
    workers = [worker for pool in pools for worker in pool.workers]
    known, idle = sum(w.hourly_cost or 0 for w in workers), sum(w.idle_hourly_cost or 0 for w in workers)
    if known:
        yield f"Spending {dollars(known)} an hour, of which {dollars(idle)} is idle."
    if unknown := [worker.name for worker in workers if worker.hourly_cost is None]:
        yield f"{'Also spending' if known else 'Spending'} an unknown amount on {', '.join(unknown)}."
