"""The tables of a tuning database.

A version only adds tables and indices to the one before it. So a migration rewrites no row, and a reader can
stand empty temporary tables in for those that an older file lacks, without writing to it.
"""

_VERSION_1 = (
    """CREATE TABLE workloads (
        hash TEXT PRIMARY KEY,  -- structural: it ignores names
        family TEXT NOT NULL,  -- it ignores sizes too
        name TEXT NOT NULL,
        operations REAL NOT NULL,
        definition TEXT NOT NULL
    )""",
    # Only the records of one task are ever ranked together.
    """CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL REFERENCES workloads,
        identity TEXT NOT NULL,  -- the target, less its hints
        threads INTEGER NOT NULL,
        mode TEXT NOT NULL,  -- warm, streamed, flushed or emulated
        target TEXT NOT NULL,
        UNIQUE (workload, identity, threads, mode)
    )""",
    # What each key's devices last reported, so that building for a key needs no lab.
    "CREATE TABLE keys (key TEXT PRIMARY KEY, target TEXT NOT NULL)",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        started REAL NOT NULL,  -- Unix time
        spent TEXT NOT NULL  -- JSON: seconds by activity
    )""",
    # Each schedule with its first trial, which is never changed.
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        task INTEGER NOT NULL REFERENCES tasks,
        run INTEGER NOT NULL REFERENCES runs,
        elapsed REAL NOT NULL,  -- since the run started
        trace TEXT NOT NULL,
        trace_digest TEXT NOT NULL,
        code_digest TEXT,
        device TEXT,
        seconds REAL,  -- on one scale with the task's other records; null for a failure
        measured_seconds REAL,  -- as the device's clock gave it
        spread REAL,
        cause TEXT,
        message TEXT,
        UNIQUE (task, trace_digest)
    )""",
    "CREATE INDEX records_by_time ON records (task, seconds)",
)

_VERSION_2 = (
    # Every later trial of a record's schedule. Rows are only ever added. The last decisive one takes the
    # place of the first trial in the ranking; the others are failures that were put down to the machine.
    """CREATE TABLE retrials (
        id INTEGER PRIMARY KEY,
        task INTEGER NOT NULL REFERENCES tasks,
        record INTEGER NOT NULL REFERENCES records,
        run INTEGER NOT NULL REFERENCES runs,
        elapsed REAL NOT NULL,
        code_digest TEXT,
        device TEXT,
        seconds REAL,  -- on the task's scale; beside a cause, the rank that a later pass restores
        measured_seconds REAL,
        spread REAL,
        cause TEXT,
        message TEXT,
        decisive INTEGER NOT NULL
    )""",
    """CREATE TABLE task_states (
        task INTEGER PRIMARY KEY REFERENCES tasks,
        scale REAL NOT NULL DEFAULT 1,  -- turns the task's stored times into those of its last final race
        unchecked TEXT  -- what the output check could not cover
    )""",
    # Anything else that a run has to keep. A new kind needs no new version of the file.
    """CREATE TABLE documents (
        kind TEXT NOT NULL,
        key TEXT NOT NULL,
        run INTEGER NOT NULL REFERENCES runs,
        content TEXT NOT NULL,  -- JSON
        PRIMARY KEY (kind, key, run)
    )""",
    "CREATE INDEX records_by_task ON records (task)",
    "CREATE INDEX records_by_code ON records (task, code_digest)",
    "CREATE INDEX records_by_run ON records (run, device, cause)",
    "CREATE INDEX retrials_by_record ON retrials (record)",
    "CREATE INDEX retrials_by_code ON retrials (task, code_digest)",
    "CREATE INDEX retrials_by_run ON retrials (run, device, cause)",
)

_VERSIONS = (_VERSION_1, _VERSION_2)
FORMAT_VERSION = len(_VERSIONS)
APPLICATION_ID = int.from_bytes(b"kfdb")


def migration(version: int) -> list[str]:
    """The statements that bring a file up to date. An empty file has version 0."""
    return [
        *(statement for added in _VERSIONS[version:] for statement in added),
        f"PRAGMA application_id = {APPLICATION_ID}",
        f"PRAGMA user_version = {FORMAT_VERSION}",
    ]


def stand_ins(version: int) -> list[str]:
    """The statements that make a temporary table for each one that a file of this version lacks."""
    tables = [statement for statement in migration(version) if statement.startswith("CREATE TABLE")]
    return [statement.replace("CREATE", "CREATE TEMPORARY", 1) for statement in tables]
