"""A plan: the engine's preview, told in terms of pools, workers and volumes. Everything here is pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..model.errors import PoolformError
from ..model.infras import rules
from ..model.quantities import format_duration
from . import budget
from .cost import Cost, estimate, switch_notes
from .differences import compare, fields, flatten, move
from .intent import Desire, Intent, number, volume_key
from .state import State

Action = Literal["create", "update", "replace", "delete"]
Kind = Literal["worker", "volume", "support"]
ACTIONS: tuple[Action, ...] = ("create", "update", "replace", "delete")
_MOST_NAMED = 20


@dataclass(frozen=True)
class Step:
    """What the engine would do to one resource."""

    key: str
    name: str
    action: Any
    inputs: tuple[str, ...]


@dataclass
class Preview:
    steps: list[Step] = field(default_factory=list[Step])
    # What the refresh found, by key: drift in our plugin's words, and any other difference from the state.
    drift: dict[str, str] = field(default_factory=dict[str, str])
    moved: set[str] = field(default_factory=set[str])
    # How drift is mended where the machine is kept, by key.
    repairs: dict[str, str] = field(default_factory=dict[str, str])
    warnings: list[str] = field(default_factory=list[str])


@dataclass(frozen=True)
class Usage:
    """What the job store knows."""

    running: Mapping[str, Sequence[int]]
    # By pool.
    waiting: Mapping[str, Sequence[int]]
    # Why a worker whose machines are there is not ready.
    unready: Mapping[str, str]
    # Pools that are not healed or grown until the next apply.
    halted: Collection[str] = ()
    # By worker, in words: the files of each job that are nowhere else.
    uncollected: Mapping[str, Sequence[str]] = field(default_factory=dict[str, Sequence[str]])


@dataclass(frozen=True)
class Change:
    action: Action
    kind: Kind
    name: str
    pool: str | None
    reasons: tuple[str, ...]
    # The running jobs that it waits for.
    jobs: tuple[int, ...] = ()


@dataclass(frozen=True)
class Drift:
    kind: Kind
    name: str
    pool: str | None
    reason: str


@dataclass(frozen=True)
class PoolChange:
    action: Action
    name: str
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """What `apply` would do."""

    changes: tuple[Change, ...]
    pools: tuple[PoolChange, ...]
    drift: tuple[Drift, ...]
    warnings: tuple[str, ...]
    cost: Cost
    # None is unknown, because this is not the stack's job store.
    jobs_affected: tuple[int, ...] | None
    # Volumes whose data it deletes, which needs `delete_volumes`.
    doomed_volumes: tuple[str, ...] = ()

    @property
    def summary(self) -> dict[str, int]:
        counted = [change.action for change in self.changes if change.kind != "support"]
        return {action: counted.count(action) for action in ACTIONS}

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": "1.0",
            "summary": self.summary,
            "changes": [vars(c) | {"reasons": list(c.reasons), "jobs": list(c.jobs)} for c in self.changes],
            "pools": [vars(pool) | {"reasons": list(pool.reasons)} for pool in self.pools],
            "drift": [dict(vars(drift)) for drift in self.drift],
            "warnings": list(self.warnings),
            "cost": self.cost.as_json(),
            "jobs_affected": None if self.jobs_affected is None else list(self.jobs_affected),
        }


def make_plan(state: State, final: Desire, preview: Preview, usage: Usage | None, only: str | None) -> Plan:
    """`final` is the intent once every change has been rolled out. `only` is the one pool that is being planned."""
    before, after = state.intent, final.intent
    cost = Cost(estimate(state.desire), estimate(final), after.budget)
    budget.check(cost.after, cost.budget)
    steps: dict[str, list[Step]] = {}
    for step in preview.steps:
        steps.setdefault(step.key, []).append(step)
    drift = {key: "it was changed outside poolform" for key in preview.moved if key in steps} | preview.drift
    for key in preview.moved - preview.drift.keys():
        if _is_changed_by_spec(before, after, key, steps.get(key, ())):
            # The change of spec explains the steps, and outputs such as a status move by themselves.
            drift.pop(key, None)

    planner = _Planner(state, final, steps, drift, preview.repairs, usage)
    changes = [*planner.volumes(), *planner.workers(), *planner.support()]
    changes = [change for change in changes if only is None or change.pool in (None, only)]
    pools = tuple(_pool_changes(before, after, usage.halted if usage else ()))
    touched = {change.pool for change in changes}
    if before.budget != after.budget:
        limits = ["none" if limit is None else str(limit) for limit in (before.budget, after.budget)]
        changes.append(Change("update", "support", "budget", None, (f"hourly: {' -> '.join(limits)}",)))
    changes += [Change(p.action, "support", p.name, p.name, p.reasons) for p in pools if p.name not in touched]
    notes = [note for pool in pools if pool.action != "delete" for note in switch_notes(after, pool.name)]
    affected = None
    if usage:
        stranded = [job for pool in pools if pool.action == "delete" for job in usage.waiting.get(pool.name, ())]
        affected = tuple(sorted({*stranded, *(job for change in changes for job in change.jobs)}))
    return Plan(
        changes=tuple(changes),
        pools=pools,
        drift=tuple(planner.drifted(key, reason) for key, reason in sorted(drift.items())),
        warnings=tuple(dict.fromkeys(preview.warnings + planner.warnings + notes)),
        cost=cost,
        jobs_affected=affected,
        doomed_volumes=tuple(planner.doomed),
    )


def _is_changed_by_spec(before: Intent, after: Intent, key: str, steps: Sequence[Step]) -> bool:
    if key.startswith("support."):
        return all(step.action in ("create", "delete") for step in steps)
    if key.startswith("volume."):
        name = key.removeprefix("volume.")
        return name in before.volumes and before.volumes[name] != after.volumes.get(name)
    return key in before.workers and before.workers[key] != after.workers.get(key)


def _pool_fields(intent: Intent, name: str) -> dict[str, str]:
    pool = intent.pools[name]
    result = fields(intent.revisions[pool.revision]) | {
        "workers": str(pool.scale),
        "stopped": str(pool.stopped).lower(),
    }
    result["protect"] = str(pool.protect).lower()
    if pool.scale.min < pool.scale.max:
        result["workers.idle"] = format_duration(pool.scale.idle)
        result["workers.unattended"] = format_duration(pool.scale.unattended)
    return result | ({} if pool.price is None else {"price": str(pool.price)})


def _pool_changes(before: Intent, after: Intent, halted: Collection[str]) -> Iterator[PoolChange]:
    was = {name: old for name, pool in after.pools.items() for old in pool.former_names if old in before.pools}
    for name in sorted(before.pools.keys() - was.values() | after.pools.keys()):
        if name in was:
            differing = compare(_pool_fields(before, was[name]), _pool_fields(after, name))
            yield PoolChange("update", name, (f"name: {was[name]} -> {name}", *map(str, differing)))
        elif name not in after.pools:
            yield PoolChange("delete", name, ("it is no longer wanted",))
        elif name not in before.pools:
            yield PoolChange("create", name, (f"workers: {after.pools[name].scale}",))
        elif differing := compare(_pool_fields(before, name), _pool_fields(after, name)):
            yield PoolChange("update", name, tuple(map(str, differing)))
        elif name in halted and not after.pools[name].job:
            yield PoolChange("update", name, ("its set-up kept failing, and is tried again",))


class _Planner:
    def __init__(
        self,
        state: State,
        final: Desire,
        steps: Mapping[str, list[Step]],
        drift: Mapping[str, str],
        repairs: Mapping[str, str],
        usage: Usage | None,
    ) -> None:
        self._state, self._final, self._steps, self._drift = state, final, steps, drift
        self._repairs = repairs
        self._usage = usage or Usage({}, {}, {})
        self._unsettled = state.unsettled()
        # For comparing a worker's old revision with its pool's new one.
        self._both = final.intent.model_copy(update={"revisions": state.intent.revisions | final.intent.revisions})
        self._offers: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.doomed: list[str] = []

    def drifted(self, key: str, reason: str) -> Drift:
        if key.startswith(("volume.", "support.")):
            return Drift("volume" if key.startswith("volume.") else "support", key.partition(".")[2], None, reason)
        return Drift("worker", key, self._pool_of(key), reason)

    def _pool_of(self, name: str) -> str:
        worker = self._final.intent.workers.get(name) or self._state.intent.workers.get(name)
        pool = worker.pool if worker else name.rpartition("-")[0]
        return next((new for new, each in self._final.intent.pools.items() if pool in each.former_names), pool)

    def _engine_says(self, key: str) -> set[str]:
        return {step.action for step in self._steps.get(key, ())}

    def _unexplained(self, key: str) -> list[str]:
        if key in self._drift:
            return [f"drift: {self._drift[key]}"]
        if key in self._unsettled:
            return ["an earlier apply did not finish it"]
        return [f"{s.action} {s.name}" + f" ({', '.join(s.inputs)})" * bool(s.inputs) for s in self._steps.get(key, ())]

    def workers(self) -> Iterator[Change]:
        names = {*self._state.intent.workers, *self._final.intent.workers}
        names |= {key for key in self._steps if not key.startswith(("volume.", "support."))}
        for name in sorted(names, key=lambda name: (name.rpartition("-")[0], number(name))):
            if verdict := self._worker(name):
                old, new = self._state.desire.worker(name), self._final.worker(name)
                for infra in {blueprint.offer.place.infra for blueprint in (old, new) if blueprint}:
                    mine = [b if b and b.offer.place.infra == infra else None for b in (old, new)]
                    self.warnings += rules(infra).warnings(*mine)
                    if mine[0] and mine[1] and (refusals := list(rules(infra).check_change(mine[0], mine[1]))):
                        raise PoolformError(f"{name}: {refusals[0]}")
                if verdict[0] in ("delete", "replace") and (files := self._usage.uncollected.get(name)):
                    listed = "; ".join(files[:_MOST_NAMED]) + " and more" * (len(files) > _MOST_NAMED)
                    self.warnings.append(
                        f'These exist only on {name}, and go with it: {listed}. Run "poolform fetch" first.'
                    )
                jobs = tuple(self._usage.running.get(name, ()))
                yield Change(verdict[0], "worker", name, self._pool_of(name), tuple(verdict[1]), jobs)

    def _worker(self, name: str) -> tuple[Action, list[str]] | None:
        old, new = self._state.intent.workers.get(name), self._final.intent.workers.get(name)
        engine = self._engine_says(name)
        if new is None:
            gone = self._pool_of(name) not in self._final.intent.pools
            return "delete", ["its pool is deleted" if gone else "its pool has fewer workers"]
        if old is None or name not in self._state.records:
            where = new.offer and ": ".join(filter(None, (str(new.offer), str(new.offer.shape))))
            return ("create", [where]) if where else None
        reasons: list[str] = []
        old = old.model_copy(update={"pool": new.pool})
        if old.revision != new.revision:
            if old.pool not in self._offers:
                self._offers[old.pool] = self._both.offers(old.pool)
            reasons += map(str, move(self._both, old, self._offers[old.pool]).changes)
        if old.stopped != new.stopped:
            reasons.append(f"stopped: {old.stopped} -> {new.stopped}".lower())
        if name in self._drift or name in self._unsettled or (engine and not reasons and old == new):
            reasons += self._unexplained(name)
        if old.incarnation != new.incarnation or "replace" in engine or ("create" in engine and name in self._drift):
            return "replace", reasons or ["a replacement was asked for"]
        if name in self._repairs and not new.stopped:
            reasons.append(self._repairs[name])
        if not reasons and name in self._usage.unready:
            reasons.append(self._usage.unready[name])
        return ("update", reasons or self._unexplained(name)) if reasons or engine else None

    def volumes(self) -> Iterator[Change]:
        before, after = self._state.intent.volumes, self._final.intent.volumes
        strays = {key.removeprefix("volume.") for key in self._steps if key.startswith("volume.")}
        for name in sorted({*before, *after, *strays}):
            key, old, new = volume_key(name), before.get(name), after.get(name)
            engine = self._engine_says(key)
            if new is None and old and old.spec.use_existing:
                yield Change("update", "volume", name, None, ("poolform lets go of it, and its data stays",))
            elif new is None:
                self.doomed.append(name)
                yield Change("delete", "volume", name, None, ("its data will be lost",))
            elif "replace" in engine:
                raise PoolformError(
                    f'Volume "{name}" would have to be replaced ({"; ".join(self._unexplained(key))}). '
                    "Undo that change, or add a volume under another name."
                )
            elif old is None or "create" in engine:
                described = [f"{path}: {text}" for path, text in flatten(new.spec.canonical()).items()]
                yield Change("create", "volume", name, None, tuple(self._unexplained(key) if old else described))
            elif engine or (old.spec, old.alias) != (new.spec, new.alias):
                differing = compare(*(flatten(v.spec.canonical() | {"name": v.alias or name}) for v in (old, new)))
                yield Change("update", "volume", name, None, tuple(map(str, differing or self._unexplained(key))))

    def support(self) -> Iterator[Change]:
        for key, steps in sorted(self._steps.items()):
            for step in steps if key.startswith("support.") else ():
                reasons = (f"drift: {self._drift[key]}",) if key in self._drift else ()
                yield Change(step.action, "support", step.name.removeprefix("support."), None, reasons)
