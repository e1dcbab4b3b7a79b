"""A new SQLite store for each test, without the costs that MLflow has for each new store."""

import shutil
import sqlite3
from functools import cache

import pytest
from sqlalchemy import Engine, event


class _CompiledOnce(dict):
    """SQLAlchemy's compiled statements. Its keys begin with the engine's own copy of a dialect."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, statement):
        super().__setitem__(key[1:], statement)


_compiled = _CompiledOnce()


@event.listens_for(Engine, "engine_connect")
def _sharing_compiled_statements(connection):
    if connection.dialect.name == "sqlite":
        connection.execution_options(compiled_cache=_compiled)


@event.listens_for(Engine, "connect")
def _without_waiting_for_the_disk(connection, _):
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(scope="session")
def _empty_database(built_once):
    """MLflow's migrations take seconds, so they run once and each test gets a copy."""
    from mlflow import MlflowClient
    from mlflow.store.db import utils

    # Else each new client reads the scripts of all migrations, to learn which is the latest.
    utils._get_latest_schema_revision = cache(utils._get_latest_schema_revision)

    def migrate(folder):
        uri = f"sqlite:///{folder / 'empty.db'}"
        client = MlflowClient(uri, uri)
        client.search_experiments()
        client.search_registered_models()

    return built_once("empty-database", migrate) / "empty.db"


@pytest.fixture(scope="session")
def new_store(_empty_database):
    """A function from a folder to the URI of a new, empty SQLite store in it."""

    def create(folder):
        folder.mkdir(parents=True, exist_ok=True)
        return f"sqlite:///{shutil.copy(_empty_database, folder / 'mlflow.db')}"

    return create


@pytest.fixture
def store(new_store, tmp_path):
    return new_store(tmp_path)
