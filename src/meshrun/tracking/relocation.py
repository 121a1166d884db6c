"""Keep mlflow.db pointing at its artifacts after the workspace has been moved or copied.

MLflow stores their absolute paths, and has no call to change one.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

_PATHS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def relocate(database: Path, root: str) -> None:
    """`root` is the URI of the artifact folder, where it is now."""
    marker = f"/{root.rpartition('/')[2]}/"
    if not database.exists():
        return
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        locations = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        old_roots = {
            location.rpartition(marker)[0] + marker
            for (location,) in locations
            if location and location.startswith("file:") and marker in location
        }
        for old in old_roots - {f"{root}/"}:
            for table, column in _PATHS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": f"{root}/"},
                )
