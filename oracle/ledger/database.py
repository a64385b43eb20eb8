"""Opening the ledger's database. All that differs between SQLite and PostgreSQL is here."""

import contextlib
import math
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from ...protos.errors import BadModel, LedgerDown
from .statements import Statement
from .tables import DATA_SETS, FORMAT, FORMAT_VERSION, metadata

_WAIT_SECONDS = 5
# After a call has waited in vain, those that queued behind it fail at once, instead of each waiting in turn.
_FAIL_FAST_SECONDS = 0.5
_AMPLE_DISK_BYTES = 64 << 20
# A replica that freezes or loses its network must neither hang, nor keep other replicas from an account.
_POSTGRESQL_LINK = {"connect_timeout": _WAIT_SECONDS, "tcp_user_timeout": 2000 * _WAIT_SECONDS, "keepalives_idle": 5}
_POSTGRESQL_SESSION = (
    f"SET statement_timeout = '{_WAIT_SECONDS}s'",
    f"SET idle_in_transaction_session_timeout = '{2 * _WAIT_SECONDS}s'",
    "SET default_transaction_isolation = 'read committed'",
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
)
_SQLITE_SESSION = (
    "PRAGMA page_size = 1024",  # a charge writes four whole pages; a ledger that exists keeps its size
    "PRAGMA synchronous = EXTRA",  # the same as FULL for a write-ahead log
    "PRAGMA fullfsync = ON",
)


class Database:
    """`where` is a SQLite file, a postgresql:// address, or None for memory.

    Unless `create`, a ledger that does not exist yet is left so, and `exists` says it.
    `name` is for messages. `location` opens it again from any folder, and may hold a password.
    `failed` is set by any failure, and is for whoever then sees a write succeed to clear.
    """

    def __init__(self, where: str | None, *, create: bool = True) -> None:
        self.durable, self.exists = where is not None, False
        self.failed = False
        self._stall, self._stall_ends = "", -math.inf
        self._kept: sa.Connection | None = None
        self._file: tuple[Path, int] | None = None
        self._sqlite = where is None or "://" not in where
        # SQLite has one writer, and sleeps where a lock would wake the next at once.
        self._turn: contextlib.AbstractContextManager[Any] = threading.Lock()
        if where is not None and not self._sqlite:
            url = _postgresql_url(where)
            self.name = url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
            link = {name: value for name, value in _POSTGRESQL_LINK.items() if name not in url.query}
            self._engine = _engine(url, _POSTGRESQL_SESSION, link, max_overflow=0, pool_timeout=_WAIT_SECONDS)
            self._turn, self.location = contextlib.nullcontext(), where
        else:
            path = None if where is None else Path(where).absolute()
            self.name = self.location = str(path or "memory")
            link = {"timeout": _WAIT_SECONDS, "check_same_thread": False}
            url = sa.URL.create("sqlite", database=str(path) if path else None)
            self._engine = _engine(url, _SQLITE_SESSION, link, poolclass=sa.StaticPool)
            if path is not None:
                if not create and not path.exists() and os.access(path.parent, os.W_OK):
                    return
                self._file = path, _private_file(path)
        try:
            self._check_format(create)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def transaction(self, *, patient: bool = False, exclusive: bool = False) -> Iterator[sa.Connection]:
        """Durable when the block ends. One that writes should do so first, since that is what takes the lock.

        A `patient` one may take as long as it needs. An `exclusive` one starts with the lock that its commit needs,
        which in SQLite without a write-ahead log waits for readers too.
        """
        with self._connection() as connection, connection.begin():
            if patient and not self._sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            if exclusive and self._sqlite:
                connection.exec_driver_sql("BEGIN EXCLUSIVE")
            yield connection

    def read(self, statement: Statement, **values: int | str | bytes) -> list[Any]:
        """The rows of one SELECT. SQLite's driver opens no transaction for it, so there is none to end."""
        with self._connection() if self._sqlite else self.transaction() as connection:
            return statement.run(connection, **values)

    @property
    def in_doubt(self) -> bool:
        """Whether there is reason to think that a commit would fail: something has, or the disk is nearly full."""
        try:
            return self.failed or bool(self._file and shutil.disk_usage(self._file[0]).free < _AMPLE_DISK_BYTES)
        except OSError:
            return True

    def choose_journal(self) -> None:
        """A write-ahead log is quicker, but holds the latest charges in a second file, which a copy or a move misses.

        So a ledger with data sets does without. SQLite can leave the log only while nobody else has the ledger open,
        so this is tried at every opening. Until it works, the data sets' marks notice a log that was left behind.
        """
        if self._file is None:
            return
        with self.transaction() as connection:
            if not sa.inspect(connection).has_table(DATA_SETS.name):
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            with contextlib.suppress(sa.exc.OperationalError):
                connection.exec_driver_sql("PRAGMA journal_mode = DELETE").close()

    def close(self) -> None:
        with self._turn:
            if self._kept is not None:
                self._kept.close()
                self._kept = None
            self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        """SQLite's only connection is kept between uses, since fetching it takes as long as a statement."""
        began = time.monotonic()
        with self._turn:
            if time.monotonic() < self._stall_ends:
                raise LedgerDown(self._stall)
            try:
                # SQLite would go on writing to a file that nobody can open again.
                if self._file and self._file[0].stat().st_ino != self._file[1]:
                    raise OSError("its file was replaced; restart to use the new one")
                connection = self._kept or self._engine.connect()
                self._kept = None
                try:
                    yield connection
                    if self._sqlite:
                        self._kept = connection
                finally:
                    # After an error it goes back to the pool, which rolls back whatever a failed commit has left open.
                    if self._kept is None:
                        connection.close()
            except sa.exc.IntegrityError:
                raise
            except (sa.exc.SQLAlchemyError, OSError) as error:
                cause = " ".join(str(getattr(error, "orig", None) or error).split())
                self.failed, message = True, f"cannot use the ledger {self.name}: {cause}"
                if (now := time.monotonic()) - began > _WAIT_SECONDS / 2:
                    self._stall, self._stall_ends = message, now + _FAIL_FAST_SECONDS
                raise LedgerDown(message) from None

    def _check_format(self, create: bool) -> None:
        # Replicas that start together race to make the tables, and those that lose look again.
        for pause in (0.05, 0.2, 0.5, None):
            try:
                with self.transaction() as connection:
                    made = sa.inspect(connection).has_table(FORMAT.name)
                    version = connection.scalar(sa.select(sa.func.max(FORMAT.c.version))) if made else None
                    if version is None and create:
                        metadata.create_all(connection)
                        connection.execute(FORMAT.insert().values(version=(version := FORMAT_VERSION)))
                if version == FORMAT_VERSION:
                    self.choose_journal()
                break
            except (LedgerDown, sa.exc.IntegrityError) as error:
                if pause is None:
                    raise BadModel(str(error)) from None
                time.sleep(pause)
        if version is not None and version > FORMAT_VERSION:
            raise BadModel(f"the ledger {self.name} has format {version}; upgrade zoracle to use it")
        self.exists = version is not None


def _postgresql_url(where: str) -> sa.URL:
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        if (url := sa.make_url(where)).drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            return url.set(drivername="postgresql+psycopg")
    raise BadModel("ledger: give the path of a SQLite file, or postgresql://USER@HOST:PORT/DATABASE")


def _engine(url: sa.URL, session: tuple[str, ...], link: dict[str, Any], **pool: Any) -> sa.Engine:
    engine = sa.create_engine(url, connect_args=link, hide_parameters=True, **pool)

    @sa.event.listens_for(engine, "connect")
    def set_up(connection: Any, _: object) -> None:
        with contextlib.closing(connection.cursor()) as cursor:
            for statement in session:
                cursor.execute(statement)
        connection.commit()

    return engine


def _private_file(path: Path) -> int:
    """Make the file, for its owner's eyes only, unless it is there. Returns its inode."""
    try:
        # Closing any handle of a file drops this process's locks on it, so one that exists is not opened.
        with contextlib.suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        return path.stat().st_ino
    except OSError as error:
        raise BadModel(f"cannot make the ledger {path}: {error.strerror}; set `ledger` to another place") from None
