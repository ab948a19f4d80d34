"""The real dispatcher, dialogue, placement and store, against simulated runners and a network that misbehaves.

`python -m tests.jobs.simulation 10000` runs that many seeds. A seed replays exactly.
"""

import random
import sys
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import PurePosixPath as Path
from unittest import mock

from sqlalchemy import StaticPool, create_engine, event, insert, select

from poolform.jobs import queue, roster, schema
from poolform.jobs.dialogue import Dialogue
from poolform.jobs.dispatcher import Berth, Dispatcher, Ended
from poolform.jobs.lifecycle import UNFINISHED
from poolform.jobs.placement import Capacity, Need, Want
from poolform.jobs.queue import Selection
from poolform.jobs.store import Store, StoreError, _Beginnings
from poolform.jobs.tasks import decode_booking, encode_need, need_of_row

CAPACITY = Capacity(nodes=2, cpus=4000, memory=16, accelerator="H100", devices=4)
SHAPE = {"nodes": 2, "cpus": 4, "memory": 16, "accelerator": "H100", "devices": 4}
NEEDS = [
    Need(),
    Need((Want(cpus=500),)),
    Need((Want(devices=1000),)),
    Need((Want(devices=500),)),
    Need((Want(devices=3000, memory=12),)),
    Need((Want(devices=2000),), nodes=2),
]
POOL_MOUNTS = {"/opt/tool": "pool"}
FILES = [{}] * 6 + [
    {"/data": "a"},
    {"/data": "b"},
    {"/data/sub": "a"},
    {"/database": "b"},
    {"/opt/tool/plugin": "a"},
    POOL_MOUNTS,
    {"~/data": "b"},
]


def task(need, **fields):
    scripts = {"name": None, "setup": "", "run": "true", "envs": {}, "secrets": None, "files": {}, "on_event": ""}
    rest = {"max_restarts": 0, "recover_on": [], "cwd": "/", "own_pool": None, "settings": {}}
    return scripts | rest | {"pool": "pool", "need": encode_need(need)} | fields


def memory_store():
    engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"isolation_level": None})
    store = Store(engine, "memory", _Beginnings("BEGIN", "BEGIN", "BEGIN"))
    with store.write() as connection:
        store._migrate(connection, last_job=0)
        pool = {"name": "pool", "infra": "local", "state": "READY", "halted": False, "min_workers": 3, "max_workers": 3}
        connection.execute(
            insert(schema.pools).values(pool | {"shapes": [SHAPE], "template": {}, "mounts": POOL_MOUNTS})
        )
    return store, engine


class Runner:
    """As `worker.runner` behaves: an id starts at most once, and only the latest leader's connection is obeyed."""

    def __init__(self, world, name, incarnation):
        self.world, self.name, self.incarnation = world, name, incarnation
        self.attempts = {}
        self.running = {}
        self.epoch, self.leader = 0, None
        self.alive = True

    def handle(self, wire, verb, argument):
        if verb == "lead" and argument >= self.epoch:
            self.epoch, self.leader = argument, wire
        elif wire is not self.leader:
            return
        elif verb == "start" and argument.id not in self.attempts:
            self.attempts[argument.id] = None
            self.running[argument.id] = argument
            self.world.started(self, argument)
        elif verb == "cancel" and self.attempts.get(argument) is None:
            self.end(argument, "cancelled")
        elif verb == "forget" and self.attempts.get(argument):
            del self.attempts[argument]
        self.report()

    def end(self, id, outcome, code=None):
        """Here an attempt is lost only by a crash."""
        self.attempts[id] = outcome, code
        if (attempt := self.running.pop(id, None)) and outcome == "succeeded":
            self.world.successes[attempt.job] += 1

    def report(self):
        reports = [
            {"id": id, "phase": "ended" if end else "running", "outcome": end and end[0], "code": end and end[1]}
            | {"detail": "", "ended_ago": 0, "crashed": end and end[0] == "lost"}
            for id, end in self.attempts.items()
        ]
        if self.leader:
            self.leader.up.append(reports)


class Wire:
    """A connection delivers in order, but as late as it likes. After a break, what was sent may still arrive."""

    def __init__(self, runner, epoch):
        self.runner, self.dialogue = runner, Dialogue()
        self.down, self.up = deque([("lead", epoch)]), deque()


class World:
    def __init__(self, seed, store, engine):
        self.random = random.Random(seed)
        self.store, self.engine = store, engine
        self.now = 1000.0
        self.runners = {f"pool-{n}": Runner(self, f"pool-{n}", 1) for n in range(3)}
        self.broken_wires = []
        self.submitted, self.cancelled = {}, set()
        self.ever_started, self.successes = set(), Counter()
        self.faults = Counter()
        # How often each job was among the victims of a crash.
        self.crashes = Counter()
        self.restart_scheduler()

    # What users and machines do.

    def submit(self):
        after = self.random.sample(sorted(self.submitted), 1) if self.submitted and self.random.random() < 0.2 else []
        choose = self.random.choice
        tasks = [task(choose(NEEDS), max_restarts=choose([0, 0, 1]), files=choose(FILES))]
        tasks += [task(choose(NEEDS), files=choose(FILES))] * (self.random.random() < 0.15)
        ids = queue.submit(self.store, None, "ada", tasks, choose([0, 0, 5, -5]), choose([1] * 9 + [2]), after)
        self.submitted |= dict.fromkeys(ids, tasks)

    def cancel(self):
        if self.submitted:
            self.cancelled.update(
                queue.cancel(self.store, Selection([self.random.choice(sorted(self.submitted))]), "ada")
            )

    def reprioritise(self):
        if unfinished := roster.unfinished_jobs(self.store):
            queue.set_priority(self.store, self.random.choice(unfinished), self.random.randint(-9, 9))

    def finish(self):
        if running := [(runner, id) for runner in self.runners.values() for id in runner.running]:
            runner, id = self.random.choice(running)
            runner.end(id, *(("succeeded", 0) if self.random.random() < 0.85 else ("failed", 3)))
            runner.report()

    # Faults.

    def preempt(self):
        runner = self.random.choice(list(self.runners.values()))
        runner.alive, runner.running = False, {}

    def crash(self):
        """Some jobs take down all that runs on their worker, every time."""
        for runner in self.runners.values():
            if any(attempt.job % 9 == 0 for attempt in runner.running.values()):
                self.take_down(runner)

    def take_down(self, runner):
        for attempt in list(runner.running.values()):
            runner.end(attempt.id, "lost")
            self.crashes[attempt.job] += 1
        runner.report()

    def break_wire(self):
        if self.wires:
            name = self.random.choice(sorted(self.wires))
            wire = self.wires.pop(name)
            self.dispatcher.close(name)
            # Some of what it had sent is lost, and the rest arrives late.
            for _ in range(self.random.randint(0, len(wire.down))):
                wire.down.pop()
            # A connection leads only once it has been accepted, which is before any later one is made.
            if not wire.down or wire.down[0][0] != "lead":
                self.broken_wires.append(wire)

    def restart_scheduler(self):
        self.broken_wires += getattr(self, "wires", {}).values()
        self.wires, self.news = {}, []
        self.dispatcher = Dispatcher(self.store, self.now)

    def fail_commit(self):
        def refuse(_):
            raise StoreError("the disk is full")

        event.listen(self.engine, "commit", refuse)
        try:
            self.dispatcher.tick(self.news, self.now)
        except StoreError:
            self.engine.raw_connection().rollback()
        event.remove(self.engine, "commit", refuse)

    # The scheduler's steps, any two of which a fault may separate.

    def connect(self):
        for name, runner in self.runners.items():
            if runner.alive and name not in self.wires:
                self.wires[name] = Wire(runner, self.dispatcher.epoch)

    def deliver(self):
        for wire in [*self.wires.values(), *self.broken_wires]:
            while wire.down and wire.runner.alive and self.random.random() < 0.7:
                wire.runner.handle(wire, *wire.down.popleft())
        self.broken_wires = [wire for wire in self.broken_wires if wire.down and wire.runner.alive]
        for name, wire in self.wires.items():
            while wire.up and self.random.random() < 0.7:
                wire.dialogue.hear(wire.up.popleft(), fit=True)
                self.dispatcher.open(name, Berth("pool", wire.runner.incarnation, CAPACITY, "local"))

    def speak(self):
        for name, wire in self.wires.items() if self.dispatcher.loaded else ():
            live = {id: a for id, a in self.dispatcher.on(name).items() if a.incarnation == wire.runner.incarnation}
            wire.down.extend((verb, live[id] if verb == "start" else id) for verb, id in wire.dialogue.errands(live))
            self.news += wire.dialogue.news(live)

    def heal(self):
        """The infra proves a machine dead. It is replaced once no attempt is on record there."""
        for name, runner in self.runners.items():
            if not runner.alive and self.dispatcher.loaded:
                self.wires.pop(name, None)
                self.dispatcher.close(name)
                self.news += [Ended(id, "lost") for id in self.dispatcher.on(name)]
                if not self.dispatcher.on(name):
                    self.runners[name] = Runner(self, name, runner.incarnation + 1)

    def tick(self):
        self.now += 1
        self.dispatcher.tick(self.news, self.now)
        self.news = []
        if any(attempt.started_at == self.now for attempt in self.dispatcher.attempts()):
            self.check_order()

    # What must always hold.

    def started(self, runner, attempt):
        assert attempt.id not in self.ever_started, "an attempt started twice"
        self.ever_started.add(attempt.id)
        everywhere = [other.job for each in self.runners.values() for other in each.running.values()]
        assert everywhere.count(attempt.job) == 1, "two attempts of a job run at once"
        used = Counter()
        for other in runner.running.values():
            for node, devices in zip(other.booking.nodes, other.booking.devices, strict=True):
                used.update({(node, device): other.booking.share / 1000 for device in devices})
                used.update({(node, "cpus"): other.booking.cpus / 4000, (node, "memory"): other.booking.memory / 16})
        assert max(used.values()) <= 1, "a GPU, CPU or byte is booked twice"
        mine = self.files_of(attempt)
        for other in runner.running.values():
            if other is not attempt and set(other.nodes) & set(attempt.nodes):
                theirs = self.files_of(other)
                for path, name in mine ^ theirs:
                    wanted = [Path(at) for at, _ in (theirs if (path, name) in mine else mine)]
                    assert not any(at.is_relative_to(path) or Path(path).is_relative_to(at) for at in wanted), (
                        "a job sees another's files"
                    )
                self.faults["shared mounts"] += mine == theirs != set(POOL_MOUNTS.items())

    def files_of(self, attempt):
        with self.store.read() as connection:
            index = connection.scalar(select(schema.attempts.c.task).where(schema.attempts.c.id == attempt.id))
        files = self.submitted[attempt.job][index]["files"]
        return {*POOL_MOUNTS.items(), *((path, name) for path, name in files.items() if path.startswith("/"))}

    def check_order(self):
        """Judged from the store alone. Each job that was passed must have a worker of its own held for it."""
        with self.store.read() as connection:
            jobs = {job.id: job for job in connection.execute(select(schema.jobs))}
            fresh = [attempt for attempt in roster.live_attempts(connection) if attempt.started_at == self.now]

        def place(job):
            return -job.priority, job.id

        eligible = [
            job
            for job in jobs.values()
            if job.status in ("PENDING", "RECOVERING")
            and (job.paused_until or 0) <= self.now
            and all(jobs[id].status == "SUCCEEDED" for id in job.after)
        ]
        for attempt in fresh:
            passed = [job for job in eligible if place(job) < place(jobs[attempt.job])]
            assert all(need_of_row(job) != need_of_row(jobs[attempt.job]) for job in passed), "order is broken"
            used_by_later = {other.worker for other in fresh if place(jobs[other.job]) >= place(jobs[attempt.job])}
            assert len(passed) + len(used_by_later) <= len(self.runners), "a job took a worker that was held"
            assert decode_booking(attempt.booking).cpus > 0
            assert (jobs[attempt.job].paused_until or 0) <= self.now, "a pause was cut short"

    def check_end(self):
        with self.store.read() as connection:
            jobs = connection.execute(select(schema.jobs)).all()
            attempts = connection.execute(select(schema.attempts)).all()
            events = connection.execute(select(schema.events)).all()
        assert {job.id for job in jobs} == self.submitted.keys(), "a job was lost"
        assert all(attempt.ended_at for attempt in attempts)
        for job in jobs:
            mine = [attempt for attempt in attempts if attempt.job == job.id]
            ends = [e.status for e in events if e.job == job.id and e.status not in UNFINISHED]
            assert ends == [job.status], "a job's end is not recorded exactly once"
            if job.status == "SUCCEEDED":
                assert [a.task for a in mine if a.outcome == "succeeded"] == list(range(len(self.submitted[job.id])))
                assert self.successes[job.id] >= len(self.submitted[job.id]), "a job succeeded that never ran"
                assert job.recoveries == sum(attempt.outcome == "lost" for attempt in mine)
            elif job.status == "FAILED" and "crashed" in job.reason:
                assert self.crashes[job.id] >= 3 and job.id % 9 == 0, "a crash was blamed on a neighbour"
                self.faults["failed by crashes"] += 1
            elif job.status == "FAILED":
                assert "dependency" in job.reason or mine[-1].outcome == "failed", "a fault was blamed on the job"
            else:
                assert job.status == "CANCELLED" and (job.id in self.cancelled or "dependency" in job.reason)

    def run(self):
        work = [self.connect, self.deliver, self.speak, self.heal, self.tick, self.crash, self.finish]
        faults = [self.preempt, self.break_wire, self.restart_scheduler, self.fail_commit]
        steps = work * 4 + [self.deliver, self.speak, self.submit] * 3 + [self.cancel, self.reprioritise] + faults
        for _ in range(200):
            step = self.random.choice(steps)
            self.faults[step.__name__] += 1
            step()
        for _ in range(2000):
            if not roster.has_unfinished_jobs(self.store):
                return self.check_end()
            for step in work:
                step()
        raise AssertionError("jobs are left after the faults have stopped")


def simulate(seeds):
    """Returns how often each kind of step was taken, and how often jobs recovered."""
    store, engine = memory_store()
    taken = Counter()
    for seed in seeds:
        with store.write() as connection:
            for table in (schema.jobs, schema.attempts, schema.events, schema.sweeps):
                connection.execute(table.delete())
            connection.execute(schema.stack.update().values(last_job=0))
        ids = (f"{number:012x}" for number in range(10**9))
        with mock.patch("poolform.jobs.dispatcher.secrets.token_hex", lambda _, ids=ids: next(ids)):
            world = World(seed, store, engine)
            try:
                world.run()
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise
        with store.read() as connection:
            taken["recoveries"] += sum(connection.scalars(select(schema.jobs.c.recoveries)))
        taken += world.faults
    return taken


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    with ProcessPoolExecutor() as pool:
        print(dict(sum(pool.map(simulate, (seeds[start : start + 100] for start in seeds[::100])), Counter())))
