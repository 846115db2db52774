"""The SQLite journal of a batch run's results. It lets a killed run resume, and keeps the results out of memory."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ...params.errors import InputError, StorageError
from .lines import Line
from .responses import Result

_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS results (
    key TEXT PRIMARY KEY, error TEXT, is_cut_off INT, prompt_tokens INT, completion_tokens INT, text TEXT
);
DELETE FROM results WHERE error IS NOT NULL;
DROP TABLE IF EXISTS lines;
CREATE TABLE lines (number INTEGER PRIMARY KEY, key TEXT, custom_id TEXT);
CREATE INDEX by_custom_id ON lines (custom_id);
"""
_ANSWERED = "FROM lines JOIN results USING (key)"
_SHOWN_FAILURES = 3


class Tally(msgspec.Struct):
    """Counts of requests and tokens for the whole batch file, including what earlier runs finished."""

    requests: int
    finished: int
    failed: int
    cut_off: int
    prompt_tokens: int
    completion_tokens: int
    first_failures: list[tuple[int, str]]
    """The line number and error message of the first few failed requests."""

    def lines(self) -> Iterator[str]:
        answered = f"{self.finished - self.failed:,} answered" + f" ({self.cut_off:,} cut off)" * bool(self.cut_off)
        yield f"{self.requests:,} request{'s' * (self.requests != 1)}: {answered}, {self.failed:,} failed"
        yield from (f"  line {number:,}: {cause:.300}" for number, cause in self.first_failures)
        yield f"Tokens: {self.prompt_tokens:,} in prompts, {self.completion_tokens:,} in completions"


class Journal:
    """The stored results of a batch run. Opening it keeps earlier answers and drops failures, so they are retried."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database, self.path = database, path

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Group changes into one transaction. Outside of one, each change is committed on its own."""
        self._database.execute("BEGIN")
        with self._database:
            yield

    def fact(self, name: str) -> Any:
        return json.loads(self._value("SELECT value FROM facts WHERE name = ?", name) or "null")

    def set_fact(self, name: str, value: Any) -> None:
        self._database.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def clear(self) -> None:
        self._database.executescript("BEGIN; DELETE FROM results; DELETE FROM facts; COMMIT;")

    def has_answers(self) -> bool:
        return bool(self._value("SELECT 1 FROM results WHERE error IS NULL"))

    def first_line_of(self, custom_id: str | int | None) -> int | None:
        number: int | None = self._value("SELECT min(number) FROM lines WHERE custom_id = ?", json.dumps(custom_id))
        return number

    def expect(self, line: Line) -> None:
        """Register an input line. The output file gets one result for each registered line, in input order."""
        self._database.execute(
            "INSERT INTO lines VALUES (?, ?, ?)", (line.number, line.key, json.dumps(line.custom_id))
        )

    def awaits(self, line: Line) -> bool:
        query = (
            "SELECT 1 FROM lines WHERE number = ?1 AND key = ?2 AND NOT EXISTS (SELECT 1 FROM results WHERE key = ?2)"
        )
        return bool(self._value(query, line.number, line.key))

    def record(self, line: Line, result: Result) -> None:
        # As JSON, since it may quote invalid Unicode.
        error = None if result.error is None else json.dumps(result.error)
        self._database.execute(
            "REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", (line.key, error, *result[2:], result.text)
        )

    def tally(self) -> Tally:
        sums = "count(*), count(error), total(is_cut_off), total(prompt_tokens), total(completion_tokens)"
        finished, failed, cut_off, read, written = map(
            int, self._database.execute(f"SELECT {sums} {_ANSWERED}").fetchone()
        )
        query = f"SELECT number, error {_ANSWERED} WHERE error IS NOT NULL ORDER BY number LIMIT {_SHOWN_FAILURES}"
        failures = [(number, json.loads(error)) for number, error in self._database.execute(query)]
        return Tally(self._value("SELECT count(*) FROM lines"), finished, failed, cut_off, read, written, failures)

    def texts(self) -> Iterator[str]:
        # CROSS makes SQLite walk the lines, which are in order, so that it sorts nothing.
        rows = self._database.execute("SELECT text FROM lines CROSS JOIN results USING (key) ORDER BY number")
        return (text for (text,) in rows)

    def _value(self, query: str, *values: Any) -> Any:
        row = self._database.execute(query, values).fetchone()
        return row and row[0]


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open and lock the journal. Delete it on exit, unless the run failed after it had recorded answers."""
    try:
        database = sqlite3.connect(path, timeout=0, isolation_level=None)
    except sqlite3.Error as error:
        raise InputError(f"cannot write the journal {path}: {error}") from None
    with closing(database):
        try:
            database.executescript(_SETUP)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"another run is writing this output, and holds {path}") from None
            raise InputError(f"cannot use the journal {path}: {error}; delete it to start again") from None
        journal = Journal(database, path)
        try:
            yield journal
        except sqlite3.Error as error:
            raise StorageError(f"cannot write the journal {path}: {error}") from None
        except BaseException:
            if not journal.has_answers():
                _delete(path)
            raise
        _delete(path)


def _delete(path: Path) -> None:
    """Delete a locked journal. The write-ahead log goes last, since the database would be corrupt without it."""
    path.unlink(missing_ok=True)
    Path(f"{path}-wal").unlink(missing_ok=True)
