"""The store's account of the files that jobs wrote and that were not collected: where they are, or why they are not."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from ..model.quantities import approximate_size
from .schema import attempts, uncollected, workers
from .store import AnyRow, Store
from .tasks import rank_nodes

if TYPE_CHECKING:
    from ..worker.artifacts import Totals

# Before an attempt's id, for what it wrote in the pool's own folder. Those are noted only as their worker goes.
IN_POOL_FOLDER = "pool-"

_IS_HERE = (workers.c.name == uncollected.c.worker) & (workers.c.incarnation == uncollected.c.incarnation)
_WITH_FILES = (
    select(uncollected, workers.c.name.is_not(None).label("has_worker"))
    .outerjoin(workers, _IS_HERE)
    .where(uncollected.c.files > 0)
    .order_by(uncollected.c.job, uncollected.c.bytes.desc())
)


class Life(NamedTuple):
    """A worker, for as long as it has the same machines."""

    name: str
    incarnation: int


def note(connection: Connection, worker: Life, id: str, job: int, node: int, left: "Totals", why: str) -> None:
    """A row with no files stays while the node still lists the attempt, so that its going is not taken for a loss."""
    before = connection.execute(delete(uncollected).where(uncollected.c.attempt == id, uncollected.c.node == node))
    if left["files"] or before.rowcount:
        where = {"attempt": id, "node": node, "job": job, "worker": worker.name, "incarnation": worker.incarnation}
        state = {"why": _storable(why), "on_worker": not id.startswith(IN_POOL_FOLDER)}
        connection.execute(
            insert(uncollected).values(where | state | left | {"names": list(map(_storable, left["names"]))})
        )


def _storable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def rows_of(connection: Connection, worker: Life) -> list[AnyRow]:
    here = (uncollected.c.worker == worker.name) & (uncollected.c.incarnation == worker.incarnation)
    return list(connection.execute(select(uncollected).where(here).order_by(uncollected.c.bytes)))


def follow(store: Store, worker: Life, nodes: "Sequence[Mapping[str, Totals]]", present: Container[str]) -> None:
    """Takes a runner's word on what each of its nodes keeps, besides the attempts that are still `present`."""
    with store.read() as connection:
        rows = {(row.attempt, row.node): row for row in rows_of(connection, worker)}
    kept = {(id, node): left for node, each in enumerate(nodes) for id, left in each.items()}
    gone = [key for key, row in rows.items() if row.on_worker and key not in kept and key[0] not in present]
    if not (gone or kept.keys() - rows.keys()):
        return
    with store.write() as connection:
        for id, node in gone:
            row = (uncollected.c.attempt == id) & (uncollected.c.node == node)
            connection.execute(delete(uncollected).where(row, uncollected.c.files == 0))
            connection.execute(update(uncollected).where(row).values(on_worker=False, why="it needed the room"))
        for id, node in kept.keys() - rows.keys():
            if job := connection.scalar(select(attempts.c.job).where(attempts.c.id == id)):
                note(connection, worker, id, job, node, kept[id, node], "their attempt was cut off")


def is_on_worker(row: AnyRow) -> bool:
    return bool(row.on_worker and row.has_worker)


def by_job(connection: Connection, ids: Collection[int]) -> dict[int, list[AnyRow]]:
    found: dict[int, list[AnyRow]] = {}
    for row in connection.execute(_WITH_FILES.where(uncollected.c.job.between(min(ids), max(ids)))) if ids else ():
        found.setdefault(row.job, []).append(row)
    return found


def by_worker(connection: Connection) -> dict[str, list[str]]:
    """In words, what would be lost with each worker."""
    rows: dict[tuple[str, int], list[AnyRow]] = {}
    for row in filter(is_on_worker, connection.execute(_WITH_FILES)):
        rows.setdefault((row.worker, row.job), []).append(row)
    found: dict[str, list[str]] = {}
    for (worker, job), group in rows.items():
        found.setdefault(worker, []).append(f"{_amount(group)} of job {job}")
    return found


def _amount(rows: Sequence[AnyRow]) -> str:
    count, names = sum(row.files for row in rows), [name for row in rows for name in row.names][:3]
    size = approximate_size(sum(row.bytes for row in rows))
    return f"{count:,} file{'s' * (count > 1)} ({size}: {', '.join(names)}{', ...' * (count > len(names))})"


def describe(rows: Sequence[AnyRow]) -> list[str]:
    """Takes those of one job."""
    groups: dict[tuple[bool, str, str], list[AnyRow]] = {}
    for row in rows:
        groups.setdefault((is_on_worker(row), row.worker, row.why), []).append(row)
    return [
        f"only on {worker}, for now: {_amount(group)}, since {why}"
        if is_there
        else f"not kept from {worker}: {_amount(group)}, since {why}"
        for (is_there, worker, why), group in groups.items()
    ]


def lost_of(store: Store, job: int) -> str:
    with store.read() as connection:
        return "; ".join(describe([row for row in by_job(connection, [job]).get(job, ()) if not is_on_worker(row)]))


def places(store: Store, job: int) -> list[tuple[AnyRow, int, int]]:
    """The attempt, rank and node of each folder of a job's that a worker has."""
    with store.read() as connection:
        kept = {(row.attempt, row.node) for row in by_job(connection, [job]).get(job, ()) if is_on_worker(row)}
        tried = connection.execute(select(attempts).where(attempts.c.job == job, attempts.c.private)).all()
    ranks = ((a, rank, node) for a in tried for rank, node in enumerate(rank_nodes(a)))
    return [
        (attempt, rank, node) for attempt, rank, node in ranks if not attempt.ended_at or (attempt.id, node) in kept
    ]
