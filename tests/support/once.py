"""What is costly to make is made once in a test run, by whichever process asks first."""

import shutil

import pytest
from filelock import FileLock


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, worker_id):
    """A function from a name and `build(folder)` to the built folder, which tests only read."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "built-once"
    shared.mkdir(exist_ok=True)

    def get(name, build):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # What a failed build left
                folder.mkdir()
                with pytest.MonkeyPatch.context() as patch:
                    patch.chdir(folder)  # MLflow puts artifacts in the working folder.
                    build(folder)
                done.touch()
        return folder

    return get
