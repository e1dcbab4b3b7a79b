"""`follow` in one process."""

import copy
import gc
import pickle
import shutil
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rl_tracking import (
    ArgumentError,
    CheckpointError,
    NotFoundError,
    follow,
    load_best_model,
    load_model,
    promote,
    rollback,
)
from rl_tracking.packing import _importing
from tests.support.acting_cases import assert_same, replay, taken, through
from tests.support.acting_checkpoints import WEIGHTS, save, trained_on
from tests.support.marked import SEEN, Marked, marked_config
from tests.support.projects import NETWORK
from tests.support.servers import wait_for
from tests.support.sweeps import warnings


def acts(policy, *arguments, **options):
    action, state = policy.predict(*arguments, **options)
    return action.tolist(), state


def test_a_loaded_policy_knows_its_version_and_uri(model, store):
    model.add(), model.move(model.add())
    for policy in (
        load_best_model("marked", "Production", tracking_uri=store),
        load_model("models:/marked@production", tracking_uri=store).with_module(None),
    ):
        assert (policy.version, policy.uri) == (2, "models:/marked/2")
        assert acts(policy, SEEN)[0] == [2, 2]
    local = load_model(model.files(1).name)
    assert (local.version, local.uri) == (None, str(model.files(1)))


def test_a_followed_policy_has_the_envs_spaces(model, following):
    policy, config = following(model.add()), marked_config(Marked)
    assert policy.observation_space == config.env_config["observations"]
    assert policy.action_space == config.env_config["actions"]
    assert policy.is_multi_agent is False


@pytest.mark.oldest
def test_a_promotion_and_a_rollback_arrive_by_themselves(model, following, store, caplog):
    policy = following(model.add(), every=0.02)
    assert (policy.version, policy.uri, acts(policy, SEEN)) == (
        1,
        "models:/marked/1",
        ([1, 1], None),
    )
    promote("marked", "Production", version=model.add(), tracking_uri=store)
    wait_for(lambda: policy.version == 2)
    assert acts(policy, SEEN)[0] == [2, 2]
    rollback("marked", "Production", tracking_uri=store)
    wait_for(lambda: policy.version == 1)
    policy.close()
    assert not policy._follower._thread.is_alive()
    assert acts(policy, SEEN)[0] == [1, 1] and warnings(caplog) == []


@pytest.mark.parametrize("case", ["a long past", "multi-agent turns with lstm", "trail"])
def test_it_acts_as_rllib_did_while_the_stage_moves_on(case, recorded, model, following, swap):
    checkpoint, diary, _ = recorded(case)
    policy, state = following(model.add_checkpoint(checkpoint)), None
    later = model.add_checkpoint(trained_on(checkpoint, Path("later")))
    for step, (start, observation, reward, expected) in enumerate(diary[:12]):
        action, state = policy.predict(observation, state, start, reward=reward)
        assert_same(action, expected)
        if step == 3:
            swap(policy, later)
    assert (state.version, policy.version) == (1, 2)
    assert policy.predict(diary[0][1], state, True)[1].version == 2
    swap(policy, 1)
    assert_same(replay(policy, diary), taken(diary))


def test_each_row_of_a_batch_changes_its_version_when_its_own_episode_ends(model, following, swap):
    policy, seen = following(model.add("tally")), [SEEN] * 3
    _, state = policy.predict(seen)
    swap(policy, model.add("tally"))
    assert acts(policy, seen, state, [0, 0, 0])[0] == [[1, 2]] * 3
    assert acts(policy, seen, state, [0, 1, 0])[0] == [[1, 3], [2, 2], [1, 3]]
    swap(policy, model.add("plain"))
    assert acts(policy, seen, state, [1, 0, 0])[0] == [[3, 3], [2, 4], [1, 4]]
    assert state.version == [3, 2, 1]
    swap(policy, 1)
    assert acts(policy, seen, state)[0] == [[1, 1], [2, 6], [1, 5]]
    assert acts(policy, seen, state, [0, 1, 0])[0] == [[1, 2], [1, 1], [1, 6]]
    assert acts(policy, seen, state)[0] == [[1, 3], [1, 2], [1, 7]] and state.version == 1


def test_a_version_with_memory_can_follow_one_without(model, following, swap, caplog):
    policy = following(model.add("plain"))
    swap(policy, model.add("tally"))
    _, state = policy.predict(SEEN, None, False)  # As Stable-Baselines3 does in an episode
    swap(policy, 1)
    assert acts(policy, SEEN, state, False)[0] == [2, 4]
    assert acts(policy, SEEN, state, True) == ([1, 1], None)
    assert ["has memory" in line for line in warnings(caplog)] == [True]


def test_agents_that_remember_nothing_get_a_new_version_at_once(recorded, model, following, swap):
    checkpoint, diary, _ = recorded("multi-agent")
    policy = following(model.add_checkpoint(trained_on(checkpoint, Path("earlier"))))
    _, state = policy.predict(diary[0][1])
    swap(policy, model.add_checkpoint(checkpoint))
    action, state = policy.predict(diary[1][1], state)
    assert_same(action, diary[1][3])
    assert state.version == 2


@pytest.mark.parametrize("case", ["multi-agent past", "multi-agent turns with lstm"])
def test_a_batch_of_teams_takes_each_row_from_its_own_version(
    case, recorded, model, following, swap
):
    checkpoint, diary, _ = recorded(case)
    policy = following(model.add_checkpoint(checkpoint))
    _, state = policy.predict([diary[0][1]] * 2)
    swap(policy, model.add_checkpoint(checkpoint))
    seen, rewards = [diary[0][1], diary[1][1]], [None, diary[1][2]]
    actions, state = policy.predict(seen, state, [True, False], reward=rewards)
    assert_same(actions, [diary[0][3], diary[1][3]])
    assert state.version == [2, 1]


def test_the_chosen_module_plays_in_every_version(recorded, model, following, swap):
    checkpoint, diary, _ = recorded("multi-agent past")
    seen = [{"red": each[1]["red"]} for each in diary if "red" in each[1]]
    chosen, usual = (load_model(checkpoint, module=m).predict(seen)[0] for m in ("cold", None))
    policy = following(model.add_checkpoint(checkpoint), module="cold")
    assert policy.predict(seen)[0] == chosen != usual
    swap(policy, model.add_checkpoint(checkpoint))
    assert (policy.version, policy.predict(seen)[0]) == (2, chosen)


def test_a_state_can_be_copied_and_pickled_but_not_lost_or_foreign(model, following, swap):
    policy = following(model.add("tally"))
    _, state = policy.predict(SEEN)
    branch, stored = copy.deepcopy(state), pickle.dumps(state)
    swap(policy, model.add("tally"))
    assert acts(policy, SEEN, state)[0] == acts(policy, SEEN, branch)[0] == [1, 2]
    del state, branch
    assert len(stored) < 2000 and acts(policy, SEEN, pickle.loads(stored))[0] == [1, 2]
    with pytest.raises(ArgumentError, match="has memory"):
        policy.predict(SEEN, None, False)
    with pytest.raises(ArgumentError, match="state must be"):
        policy.predict(SEEN, policy.current.predict(SEEN)[1])
    with pickle.loads(pickle.dumps(policy)) as twin:
        swap(twin, 1)
        assert (twin.version, policy.version) == (1, 2)


class Paid(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            if len(episode):
                episode.get_rewards(-1)
        return batch


def truncated(model):
    (model.files(model.add()) / "checkpoint" / WEIGHTS).write_bytes(b"\x80")


def paid(model):
    model.add_checkpoint(save(through(marked_config(Marked), Paid), Path("paid").absolute()))


class Exits:
    def __reduce__(self):
        return sys.exit, (2,)


def exits(model):
    file = (model.files(model.add()) / "checkpoint" / WEIGHTS).with_name("class_and_ctor_args.pkl")
    file.write_bytes(pickle.dumps(Exits()))


BROKEN = {
    "SystemExit": exits,
    "module_state.pkl": truncated,
    "are missing": lambda model: shutil.rmtree(model.files(model.add())),
    "other spaces": lambda model: model.add("wide"),
    "not finite": lambda model: model.add(mark=np.nan),
    "computes NaN": lambda model: model.add(mark=-1),
    "past rewards": paid,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_version_replaces_nothing_and_warns_once(
    cause, model, following, swap, caplog, monkeypatch
):
    policy, fetches = following(model.add()), []
    policy.predict(SEEN)
    source = policy._follower._source
    fetch = source.fetch
    monkeypatch.setattr(source, "fetch", lambda *given: fetches.append(1) or fetch(*given))
    BROKEN[cause](model)
    for _ in range(3):
        swap(policy, 2)
    assert (policy.version, acts(policy, SEEN)[0], len(fetches)) == (1, [1, 1], 1)
    (line,) = warnings(caplog)
    assert cause in line and "Version 2" in line and cause in policy.problem
    swap(policy, model.add())
    assert (policy.version, policy.problem) == (3, None)


def test_the_trial_goes_by_all_rows_of_the_latest_calls(model, following, swap):
    policy = following(model.add())
    policy.predict(SEEN, reward=1)
    for _ in range(8):
        policy.predict([SEEN, [3e38, 0, 0]] if _ == 2 else SEEN)
    paid(model)
    for number, cause in ((2, "past rewards"), (model.add(), "NaN")):  # Version 3 overflows.
        swap(policy, number)
        assert policy.version == 1 and cause in policy.problem
    policy.predict(SEEN, reward=1), policy.predict(SEEN)  # The second begins an episode.
    swap(policy, 2)
    assert policy.version == 2


class Picky(Marked):
    def _forward(self, batch, **_):
        return self._output(1 / (batch["obs"][..., :1] == 1).float())


def test_a_mask_of_floats_is_no_reason_to_refuse_a_version(model, following):
    policy = following(model.add_checkpoint(save(marked_config(Picky), Path("picky").absolute())))
    assert acts(policy, SEEN)[0] == [1, 1]


def test_a_refused_version_gets_another_try_later(model, following, swap, caplog):
    policy, files = following(model.add()), model.files(model.add())
    files.rename("away")
    swap(policy, 2)
    policy._follower._refusal.until = 0
    swap(policy, 2)
    assert policy._follower._refusal.pause == 120
    Path("away").rename(files)
    policy._follower._refusal.until = 0
    swap(policy, 2)
    assert (policy.version, policy.problem, len(warnings(caplog))) == (2, None, 1)


def test_an_empty_stage_and_a_deleted_model_change_nothing(model, following, swap, caplog):
    policy = following(model.add())
    model.client.delete_registered_model_alias("marked", "production")
    policy._follower.look()
    assert "No version holds" in policy.problem
    model.client.delete_registered_model("marked")
    policy._follower.look()
    assert acts(policy, SEEN)[0] == [1, 1] and len(warnings(caplog)) == 1
    model.client.create_registered_model("marked")
    model.add(mark=7)
    swap(policy, 1)  # The same number, and other weights
    assert (acts(policy, SEEN)[0], policy.problem) == ([7, 7], None)


def test_a_rollback_during_a_load_wins(model, following, swap, monkeypatch):
    policy = following(model.add())
    source = policy._follower._source
    fetch = source.fetch
    monkeypatch.setattr(source, "fetch", lambda *given: model.move(1) or fetch(*given))
    swap(policy, model.add())
    assert policy.version == 1


def test_with_nothing_to_begin_with_it_raises(model, following, store):
    with pytest.raises(NotFoundError, match="No version of 'marked' is in stage 'Production'"):
        follow("marked", "Production", tracking_uri=store)
    with pytest.raises(CheckpointError, match="computes NaN"):
        following(model.add(mark=-1))
    for wrong, message in (({"every": 0}, "above 0"), ({"stage": "3"}, "cannot be a stage")):
        with pytest.raises(ArgumentError, match=message):
            follow(**{"name": "marked", "stage": "Production", "tracking_uri": store} | wrong)


def test_old_versions_are_freed_without_a_collection_and_so_is_a_dropped_policy(
    model, store, swap, monkeypatch, tmp_path
):
    model.move(model.add("tally")), model.add("tally")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    policy = follow("marked", "Production", every=3600, tracking_uri=store)
    gc.disable()  # A full collection would pause acting, so none may be needed.
    try:
        weights, (_, state) = weakref.ref(policy.current.module.mark), policy.predict(SEEN)
        swap(policy, 2)
        assert weights() is not None
        policy.predict(SEEN, state, True)
        assert weights() is None and list((tmp_path / "scratch").iterdir()) == []
    finally:
        gc.enable()
    thread = policy._follower._thread
    del policy
    gc.collect()
    assert not thread.is_alive()


def test_threads_never_mix_versions(model, following):
    policy, done = following(model.add("tally"), every=0.01), threading.Event()

    def play():
        seen = set()
        while not done.wait(0.002):
            state = None
            for step in range(1, 6):
                action, state = acts(policy, SEEN, state)
                assert action == [state.version, state.version * step]
            seen.add(state.version)
        return seen

    with ThreadPoolExecutor(3) as pool:
        players = [pool.submit(play) for _ in range(3)]
        try:
            for number in (model.add("tally"), 1, 2):
                model.move(number)
                wait_for(lambda: policy.version == number, 30)  # noqa: B023
        finally:
            done.set()
    assert set().union(*(each.result() for each in players)) == {1, 2}


SLOW_SETUP = """
class Network(Network):
    def setup(self):
        import time
        time.sleep(0.05)
        from .habit import BIAS
        super().setup()
        self.favourite = BIAS.index(100)

    def _forward(self, batch, **_):
        import time
        time.sleep(0.005)
        return super()._forward(batch)
"""


def test_versions_with_different_code_each_run_their_own_and_leave_none(projects, model, following):
    for action in (1, 2):
        project = projects(action=action)
        project.write(f"{project.name}/network.py", NETWORK + SLOW_SETUP)
        model.add_folder(project.model())
    before = set(_importing._unpacked)
    policy = following(1, every=0.01)
    (first,) = (code.folder for key, code in _importing._unpacked.items() if key not in before)
    for number in (2, 1, 2):
        model.move(number)
        deadline, version = time.monotonic() + 30, None
        while version != number:
            current = policy.current
            version = current.version
            assert current.predict([0, 0])[0] == current.module.favourite == version
            assert time.monotonic() < deadline and policy.problem is None
    del current
    wait_for(lambda: len(set(_importing._unpacked) - before) == 1, 30)
    assert not first.exists() and policy.predict([0, 0])[0] == 2
    assert sys.modules[f"{project.name}.habit"].BIAS[2] == 100
