"""Secrets are replaced in files of any format, which stay whole, and are put back again."""

import gzip
import json
import os
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import cloudpickle

from rl_tracking.utils.secrets import Clues, fill_in, mask_files, mask_known, withhold
from tests.support.leaks import leaks

KEY = "xQ9zLm" + "7731madeUp"
VARIABLE = "RL_TRACKING_SECRET_API_KEY"
WEIGHTS = np.random.default_rng(0).random(300_000)  # Large enough for the file to be mapped


@dataclass
class Client:
    api_key: str


@pytest.fixture
def folder():
    Path("files").mkdir()
    return Path("files")


def by_pickle(protocol):
    return lambda data, path: path.write_bytes(pickle.dumps(data, protocol)), loads


def loads(path):
    return pickle.loads(path.read_bytes())


FORMATS = {
    **{f"protocol{protocol}.pkl": by_pickle(protocol) for protocol in (2, 3, 4, 5)},
    "nested.pkl": (
        lambda data, path: path.write_bytes(pickle.dumps([pickle.dumps(data)])),
        lambda path: pickle.loads(loads(path)[0]),
    ),
    "state.pkl.gz": (
        lambda data, path: path.write_bytes(gzip.compress(pickle.dumps(data), 1)),
        lambda path: pickle.loads(gzip.decompress(path.read_bytes())),
    ),
    "model.pt": (torch.save, lambda path: torch.load(path, weights_only=False)),
    "legacy.pt": (
        lambda data, path: torch.save(data, path, _use_new_zipfile_serialization=False),
        lambda path: torch.load(path, weights_only=False),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_pickle_keeps_all_else_and_gets_its_secret_back(folder, monkeypatch, name):
    save, load = FORMATS[name]
    config = {"api_key": KEY, "url": f"https://example.com/{KEY}/é", "password": 20240607}
    data = {"env_config": config, "client": Client(KEY), "weights": WEIGHTS, "t": torch.ones(9**5)}
    save(data, Path("original"))
    os.link("original", folder / name)

    places = withhold(folder, Clues())
    assert places == {
        VARIABLE: "env_config/api_key",
        "RL_TRACKING_SECRET_PASSWORD": "env_config/password",
    }
    stored = load(folder / name)
    assert KEY.encode() not in (folder / name).read_bytes() + pickle.dumps(stored)
    assert stored["env_config"]["url"] == f"https://example.com/<withheld:{VARIABLE}>/é"
    assert (stored["weights"] == WEIGHTS).all() and stored["t"].sum() == 9**5
    assert load(Path("original"))["env_config"] == config

    monkeypatch.setenv(VARIABLE, KEY)
    assert fill_in(folder, {})[1] == {"RL_TRACKING_SECRET_PASSWORD": "env_config/password"}
    assert fill_in(folder, {"password": 20240607})[1] == {}
    assert (
        load(folder / name)["env_config"] == config and load(folder / name)["client"].api_key == KEY
    )


@pytest.mark.parametrize(
    "name, text, load",
    [("a.json", json.dumps, json.loads), ("a.yaml", yaml.safe_dump, yaml.safe_load)],
)
def test_a_settings_file_stays_readable(folder, monkeypatch, name, text, load):
    (folder / name).write_text(text({"api_key": KEY, "lr": 0.1}))
    assert withhold(folder, Clues()) == {VARIABLE: f"{name}:1"}
    assert load((folder / name).read_text()) == {"api_key": f"<withheld:{VARIABLE}>", "lr": 0.1}
    monkeypatch.setenv(VARIABLE, 'new"key\\')
    fill_in(folder, {})
    assert load((folder / name).read_text())["api_key"] == 'new"key\\'


def test_what_only_the_driver_knew_is_found_by_its_fingerprint_in_any_file(folder, monkeypatch):
    monkeypatch.setenv("SIM_API_KEY", KEY)
    clues = Clues.of([])
    monkeypatch.delenv("SIM_API_KEY")
    assert KEY not in repr(clues)
    (folder / "a.pkl").write_bytes(pickle.dumps({"login": f"me/{KEY}", "n": np.str_(KEY)}))
    (folder / "raw.bin").write_bytes(WEIGHTS.tobytes() + KEY.encode())
    joblib.dump({"weights": WEIGHTS, "note": KEY}, folder / "a.joblib")
    np.savez_compressed(folder / "a.npz", note=KEY, weights=WEIGHTS)
    assert withhold(folder, clues) == {"SIM_API_KEY": "a.pkl"}
    stars = "*" * len(KEY)
    assert loads(folder / "a.pkl") == {"login": "me/<withheld:SIM_API_KEY>", "n": stars}
    assert (folder / "raw.bin").read_bytes() == WEIGHTS.tobytes() + stars.encode()
    for stored in (joblib.load(folder / "a.joblib"), np.load(folder / "a.npz")):
        assert stored["note"] == stars and (stored["weights"] == WEIGHTS).all()


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_secret_behind_a_replay_buffer_is_found(folder, protocol):
    buffer = [[float(step)] for step in range(40_000)]
    (folder / "named.pkl").write_bytes(pickle.dumps([buffer, {"api_key": KEY}], protocol))
    (folder / "bare.pkl").write_bytes(pickle.dumps([buffer, KEY], protocol))
    withhold(folder, Clues())
    assert loads(folder / "named.pkl") == [buffer, {"api_key": f"<withheld:{VARIABLE}>"}]
    assert loads(folder / "bare.pkl") == [buffer, "*" * len(KEY)]


def test_a_config_that_comes_again_is_searched_for_the_keys_of_each_call(tmp_path):
    config = {"notes": [f"note {number}" for number in range(1000)], "login": {"who": ["acme"]}}
    for number, keys in enumerate([[], ["login"], ["login"], []]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "config.pkl").write_bytes(pickle.dumps(config))
        withhold(folder, Clues(keys))
        stored = pickle.loads((folder / "config.pkl").read_bytes())
        assert stored["notes"] == config["notes"]
        assert stored["login"]["who"][0].startswith("<withheld:" if keys else "acme")


def test_a_password_that_is_also_a_setting_leaves_that_setting(folder):
    word = "relu"  # One object, so the pickle has it once.
    for order in (1, -1):
        items = [("env_config", {"password": word, "dsn": "me/relu"}), ("activation", word)]
        (folder / "a.pkl").write_bytes(pickle.dumps(dict(items[::order])))
        withhold(folder, Clues())
        stored = loads(folder / "a.pkl")
        assert stored["activation"] == "relu" and "relu" not in repr(stored["env_config"])


def test_secrets_in_pickled_code_are_replaced_and_the_code_still_runs(folder):
    scope = {"__name__": "__main__"}
    source = f"""
API_KEY = "swordfish"
def closing(token): return lambda: token
class Env:
    password: "str"
    PASS = "skip"
    def in_a_global(self): return API_KEY
    def in_a_constant(self): return dict(api_key="{KEY}1")
    def in_a_default(self, secret="{KEY}2"): return secret
    in_a_closure = staticmethod(closing("{KEY}3"))
    def harmless(self):
        for key in ["model_ab12cd34ef"]: return key
"""
    exec(source, scope)
    (folder / "a.pkl").write_bytes(cloudpickle.dumps(scope["Env"]))
    assert len(withhold(folder, Clues())) == 4
    stored = (folder / "a.pkl").read_bytes()
    assert KEY.encode() not in stored and b"swordfish" not in stored
    env = pickle.loads(stored)()
    assert env.in_a_constant()["api_key"].startswith("<withheld:")
    assert (env.harmless(), env.PASS) == ("model_ab12cd34ef", "skip")


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("kind", ["str", "str | None", "Optional[str]", "bytes", "Sealed"])
@pytest.mark.parametrize("default", ["", " = None"])
def test_a_field_that_is_declared_for_a_secret_asks_for_no_second_one(
    folder, first_line, kind, default
):
    scope = {"__name__": "__main__"}
    source = f"""{first_line}
from dataclasses import dataclass
from typing import NamedTuple, Optional
class Sealed(str): ...
@dataclass
class Login:
    user: str
    password: {kind}{default}
    def renew(self, api_key: {kind}):
        '''Log in again.

        api_key: str
        '''
class Pair(NamedTuple):
    password: {kind}{default}
"""
    exec(source, scope)
    config = {"login": scope["Login"]("me", KEY), "pair": scope["Pair"]}
    (folder / "a.pkl").write_bytes(cloudpickle.dumps({"env_config": config}))
    assert withhold(folder, Clues()) == {"RL_TRACKING_SECRET_PASSWORD": "env_config/login/password"}
    assert leaks([KEY], folder) == {}


def test_a_secret_in_a_docstring_is_masked_and_not_asked_for(folder):
    documented = type("Env", (), {"__module__": "__main__", "__doc__": f"Pass api_key='{KEY}'."})
    (folder / "a.pkl").write_bytes(cloudpickle.dumps(documented))
    assert withhold(folder, Clues()) == {}
    assert leaks([KEY], folder) == {}


def test_one_secret_is_one_variable_however_files_spell_it(folder, monkeypatch):
    password = 'pa"ss-é-7731'
    (folder / "a.pkl").write_bytes(pickle.dumps({"password": password, "args": [("api_key", KEY)]}))
    (folder / "a.json").write_text(json.dumps({"password": password}))
    (folder / f"cache_{KEY}.csv").write_text('note\n"pa""ss-é-7731"\n')
    assert list(withhold(folder, Clues())) == [VARIABLE, "RL_TRACKING_SECRET_PASSWORD"]
    assert leaks(["7731"], folder) == {}
    monkeypatch.setenv(VARIABLE, KEY)
    fill_in(folder, {"password": password})
    assert json.loads((folder / "a.json").read_text()) == {"password": password}
    assert (folder / f"cache_{KEY}.csv").exists()


def test_two_secrets_under_one_name_get_a_variable_each(folder):
    config = {"a": {"password": "swordfish"}, "b": {"password": "hunter2"}}
    config["url"] = f"https://example.com/?appid={KEY}"
    (folder / "a.pkl").write_bytes(pickle.dumps({"env_config": config}))
    assert sorted(withhold(folder, Clues()).values()) == [
        f"env_config/{path}" for path in ("a/password", "b/password", "url")
    ]
    assert fill_in(folder, config) == ({"swordfish", "hunter2", KEY}, {})
    assert loads(folder / "a.pkl") == {"env_config": config}


_texts = st.sampled_from(["a", "é\ud800", "weights", "b" * 300])
_data = st.recursive(
    _texts | st.integers() | st.binary() | st.floats(allow_nan=False) | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_texts, inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(_data, st.sampled_from([2, 3, 4, 5]), st.integers(0, 200))
def test_any_pickle_changes_only_in_its_secret_even_if_it_is_cut(
    tmp_path_factory, data, protocol, cut
):
    folder = tmp_path_factory.mktemp("any")
    pickled = pickle.dumps([data, {"api_key": KEY}, {frozenset([1])}, data], protocol)
    (folder / "a.pkl").write_bytes(pickled)
    (folder / "cut.pkl").write_bytes(pickled[: -1 - cut])
    mask_files(folder)
    assert loads(folder / "a.pkl") == [data, {"api_key": "***"}, {frozenset([1])}, data]
    assert KEY.encode() not in (folder / "cut.pkl").read_bytes()


def test_a_runs_files_are_masked_and_the_others_are_not_touched(folder):
    (folder / ".netrc").write_text("machine db login me password swordfish")
    (folder / "log.txt").write_bytes(f"caf\xe9 {KEY}\r\n".encode("latin-1"))
    (folder / "windows.txt").write_text(f"is {KEY}", "utf-16")
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.json", json.dumps({"password": "hunter2"}))
    np.save(folder / "weights.npy", WEIGHTS)
    inode = (folder / "weights.npy").stat().st_ino
    mask_known(folder, [KEY])
    mask_files(folder)
    assert (folder / ".netrc").read_text() == "***"
    assert (folder / "log.txt").read_bytes() == b"caf\xe9 ***\r\n"
    assert (folder / "windows.txt").read_text("utf-16") == f"is {'*' * len(KEY)}"
    assert json.loads(zipfile.ZipFile(folder / "all.zip").read("a.json")) == {"password": "***"}
    assert (folder / "weights.npy").stat().st_ino == inode
