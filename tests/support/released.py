"""Unpacking what the releases wrote: 256e826, and c0fba49 in its folder. Each has a make.py."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.recorded import DATA

SAMPLES = DATA / "released"


def unpack(name):
    """Unpack a sample into the working folder. Returns the URI of its store, if it has one."""
    shutil.unpack_archive(SAMPLES / f"{name}.zip")
    if not Path("mlflow.sql").exists():
        return None
    dump = Path("mlflow.sql").read_text()
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript(
            dump.replace(f"/tmp/rl-tracking-sample/{Path(name).name}", str(Path.cwd()))
        )
    return f"sqlite:///{Path('mlflow.db').absolute()}"


def upgraded(uri):
    """What `mlflow db upgrade` does."""
    import sqlalchemy
    from mlflow.store.db.utils import _upgrade_db

    _upgrade_db(sqlalchemy.create_engine(uri))
    return uri
