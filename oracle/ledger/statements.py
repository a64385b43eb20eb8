"""The statements that every query runs: written once with SQLAlchemy, and sent straight to the database's driver."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa


@dataclass(frozen=True)
class _Compiled:
    """`order` is that of the parameters, for a driver that takes them by position."""

    sql: str
    order: Sequence[str] | None
    constants: dict[str, Any]


class Statement:
    """A statement that is compiled once for each kind of database.

    SQLAlchemy's own way to a result takes longer than SQLite takes to find it. This way converts no values, so they
    must be what both drivers take as they are: whole numbers, text, bytes or None.
    """

    def __init__(self, statement: sa.Select[Any] | sa.Insert | sa.Update) -> None:
        self._statement = statement
        columns = [str(name) for name, _ in statement.exported_columns.items()]
        self._row: Callable[..., Any] = namedtuple("Row", columns)  # type: ignore[misc]
        self._compiled: dict[str, _Compiled] = {}

    def run(self, connection: sa.Connection, **values: int | str | bytes | None) -> list[Any]:
        """Run it in the connection's transaction, and return its rows as named tuples. Errors are SQLAlchemy's."""
        compiled = self._for(connection.dialect)
        named = compiled.constants | values
        parameters = named if compiled.order is None else [named[name] for name in compiled.order]
        driver = connection.dialect.loaded_dbapi
        try:
            cursor = connection.connection.cursor()
            try:
                cursor.execute(compiled.sql, parameters)
                return [self._row(*row) for row in cursor.fetchall()] if cursor.description else []
            finally:
                cursor.close()
        except driver.Error as error:
            # If the server is lost, the transaction's rollback fails too, and that is what empties the pool.
            kind = sa.exc.IntegrityError if isinstance(error, driver.IntegrityError) else sa.exc.DBAPIError
            raise kind(compiled.sql, None, error) from None

    def _for(self, dialect: sa.Dialect) -> _Compiled:
        if dialect.name not in self._compiled:
            compiled = self._statement.compile(dialect=dialect)
            constants = {name: value for name, value in compiled.params.items() if value is not None}
            self._compiled[dialect.name] = _Compiled(compiled.string, compiled.positiontup, constants)
        return self._compiled[dialect.name]


class Returning:
    """A write that gives the rows that it wrote, which `written` must select.

    SQLite has had RETURNING only since 3.35, so there the rows are read afterwards. That takes it no round trip.
    """

    def __init__(self, write: sa.Insert | sa.Update, written: sa.Select[Any]) -> None:
        # First, since a copy of `write` would keep the empty list of columns that reading it leaves cached.
        self._both = Statement(write.returning(*written.selected_columns))
        self._write, self._written = Statement(write), Statement(written)

    def run(self, connection: sa.Connection, **values: int | str | bytes | None) -> list[Any]:
        if connection.dialect.name != "sqlite":
            return self._both.run(connection, **values)
        self._write.run(connection, **values)
        return self._written.run(connection, **values)
