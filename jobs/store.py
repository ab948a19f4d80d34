"""The job store: opening it, migrating it, and its transactions. Writers take turns, so each sees all before it."""

import contextlib
import time
import uuid
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, insert, inspect, select, text

from ..model.errors import PoolformError
from ..model.project import Project, private_folder
from . import schema

T = TypeVar("T")
# A row, read by its column names. SQLAlchemy types a row by its length, which varies with the query.
AnyRow = Any


class StoreError(PoolformError):
    """The store cannot be used at the moment. Nothing of the transaction was written."""


class Store:
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name = engine, name
        with self.read() as connection:
            version = _version(connection)
        if version != schema.VERSION:
            with self.write() as connection:
                self._migrate(connection)

    @classmethod
    def open(cls, project: Project) -> "Store":
        path = private_folder(project.folder) / "jobs.db"
        engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 60})
        event.listen(engine, "connect", _prepare_sqlite)
        return cls(engine, str(path))

    def read(self) -> contextlib.AbstractContextManager[Connection]:
        """One consistent view."""
        return self._transaction("BEGIN")

    def write(self) -> contextlib.AbstractContextManager[Connection]:
        """Committed to disk when the block ends."""
        return self._transaction("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Generator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except exc.DatabaseError as error:
            if isinstance(error, exc.IntegrityError | exc.ProgrammingError):
                raise
            raise StoreError(f"The job store {self._name} cannot be used: {error.orig}.") from error

    def _migrate(self, connection: Connection) -> None:
        from alembic import command
        from alembic.config import Config

        if (_version(connection) or "") > schema.VERSION:
            raise PoolformError(f"The job store {self._name} was written by a newer poolform. Upgrade yours.")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(config, "head")
        if not connection.execute(select(schema.stack)).first():
            counters = dict.fromkeys(("last_job", "epoch", "asked", "answered"), 0)
            connection.execute(insert(schema.stack).values(id=uuid.uuid4().hex, settled=True, **counters))

    def stack(self) -> AnyRow:
        with self.read() as connection:
            return stack_row(connection)

    def close(self) -> None:
        self._engine.dispose()


_STACK = select(schema.stack)


def stack_row(connection: Connection) -> AnyRow:
    return connection.execute(_STACK).one()


def _version(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))


def _prepare_sqlite(connection: Any, _: Any) -> None:
    # We begin transactions ourselves, to say which of them write.
    connection.isolation_level = None
    for _ in range(100):
        # Changing the mode does not wait for other connections, as everything else does.
        with contextlib.suppress(connection.OperationalError):
            connection.execute("PRAGMA journal_mode=WAL")
            break
        time.sleep(0.05)
    connection.execute("PRAGMA synchronous=FULL")


def batches(items: Iterable[T], size: int = 5000) -> Iterator[list[T]]:
    """For `IN` lists, whose length databases limit."""
    everything = list(items)
    return (everything[start : start + size] for start in range(0, len(everything), size))
