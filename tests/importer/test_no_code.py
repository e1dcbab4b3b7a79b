"""An import runs nothing that a checkpoint's pickles name."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from rl_tracking import load_model
from rl_tracking.policy import read_spaces_only
from tests.support.acting_checkpoints import save, team
from tests.support.tune_folders import run_import, scored, write_trial

TRIAL = Path("sweep/train_abcde_00000_0_2023-11-14_22-13-20")


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __call__(self, module, batch=None):
        return True

    def __reduce__(self):
        return _touched, (self.path,)


def _touched(path):
    Path(path).touch()
    return Touches(path)


@pytest.fixture(scope="module")
def trapped(tmp_path_factory):
    """A real checkpoint, whose `policies_to_train` leaves a file when it is unpickled."""
    folder = tmp_path_factory.mktemp("trapped")
    config = team().multi_agent(policies_to_train=Touches(folder / "ran"))
    return save(config, folder / "checkpoint"), folder / "ran"


def import_it(checkpoint, store):
    write_trial(TRIAL, scored([1]), {})
    shutil.copytree(checkpoint, TRIAL / "checkpoint_000000", dirs_exist_ok=True)
    assert "registered: 1" in run_import("sweep", store, "--metric", "score")


def test_a_function_in_the_config_is_not_run_and_the_version_still_acts(trapped, store):
    checkpoint, sign = trapped
    sign.unlink(missing_ok=True)
    import_it(checkpoint, store)
    assert not sign.exists()
    assert load_model("models:/toy/1", tracking_uri=store).is_multi_agent
    assert sign.exists()


def call(module, name, *arguments):
    pushed = (pickle.dumps(each, 2)[2:-1] for each in (module, name))
    return b"\x80\x04" + b"".join(pushed) + b"\x93" + pickle.dumps(arguments, 2)[2:-1] + b"R."


@pytest.mark.parametrize(
    "function", [("numpy", "savetxt"), ("gymnasium.spaces.box", "np.savetxt")], ids=str
)
def test_no_function_of_numpy_is_run_either(trapped, store, function):
    pickle.loads(trap := call(*function, "ran", [1]))
    Path("ran").unlink()
    for file in Path(shutil.copytree(trapped[0], "checkpoint")).rglob("*.pkl"):
        file.write_bytes(trap)
    import_it("checkpoint", store)
    assert not Path("ran").exists()


@pytest.mark.parametrize("protocol", [4, 5])
def test_arrays_are_read_as_they_are_unless_they_hold_objects(protocol):
    block = np.arange(24.0).reshape(2, 3, 4)
    arrays = [block, block.T, block.transpose(1, 2, 0), block[:, ::2].astype(">i2"), np.float32(2)]
    Path("a.pkl").write_bytes(pickle.dumps([*arrays, np.array([{}])], protocol))
    *read, objects = read_spaces_only(Path("a.pkl"))
    assert all(np.array_equal(ours, its) for ours, its in zip(read, arrays, strict=True))
    assert objects.size == 0
