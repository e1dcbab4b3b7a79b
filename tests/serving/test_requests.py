"""A replica's answers, without Serve around them."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import tree
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ray.rllib.connectors.env_to_module import FlattenObservations
from starlette.requests import Request

from rl_tracking.runtime import plain
from rl_tracking.serving import _service
from rl_tracking.serving._requests import act_on
from rl_tracking.serving._service import Service
from tests.support.acting_cases import NOT_HELD, assert_same, through, train_and_watch
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import VECTOR, Diary, Rewriting
from tests.support.marked import SEEN, Marked, marked_config


class Replica:
    """Requests that are posted together are one batch."""

    def __init__(self, policy):
        self.policy, self.batches, self._waiting = policy, [], []
        self.service = Service(policy._follower, self._act, max_body_mb=0.5)

    async def _act(self, job):
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((job, result))
        await asyncio.sleep(0)
        if self._waiting:
            jobs, results = zip(*self._waiting, strict=True)
            self._waiting = []
            self.batches.append(len(jobs))
            for each, acted in zip(results, act_on(list(jobs)), strict=True):
                each.set_result(acted)
        return await result

    async def send(self, body, method="POST", path="/predict", headers=()):
        content = body if isinstance(body, bytes) else json.dumps(plain(body)).encode()

        async def receive():
            return {"type": "http.request", "body": content}

        scope = {"type": "http", "method": method, "path": path, "headers": list(headers)}
        reply = await self.service.answer(Request(scope, receive))
        return json.loads(reply.body) | {"status": reply.status_code}

    def post(self, body, **options):
        return asyncio.run(self.send(body, **options))

    def post_together(self, bodies):
        async def send_all():
            return await asyncio.gather(*map(self.send, bodies))

        return asyncio.run(send_all())


@pytest.fixture
def replica(following):
    return lambda number: Replica(following(number))


def assert_plays(replicas, diary):
    state = None
    for step, (start, observation, reward, expected) in enumerate(diary):
        request = {"obs": observation, "state": None if start else state, "reward": reward}
        reply = replicas[step % len(replicas)].post(request)
        assert reply["status"] == 200, reply
        state = reply["state"]
        assert_same(reply["action"], json.loads(json.dumps(plain(expected))))
        assert {type(each) for each in tree.flatten(state)} <= {int, float, type(None)}


@pytest.mark.parametrize(
    "case",
    [
        *("filter", "every space", "tuple", "action mask", "a long past", "stacked frames"),
        *("trail", "multi-agent", "multi-agent turns with lstm", "multi-agent trails"),
    ],
)
def test_replicas_take_turns_and_act_as_rllib_did(case, recorded, model, replica):
    checkpoint, diary, _ = recorded(case)
    number = model.add_checkpoint(checkpoint)
    assert_plays([replica(number), replica(number)], diary[:15])


def test_keys_that_json_makes_texts_of_are_understood(model, replica):
    numbered = spaces.Dict({1: VECTOR, 2: spaces.Dict({7: spaces.Discrete(3)})})
    config = through(ppo(Diary, {"observations": numbered}), FlattenObservations)
    diary, _ = train_and_watch(config, Path("numbered").absolute())
    assert_plays([replica(model.add_checkpoint(Path("numbered")))], diary[:5])


def test_a_list_of_tuples_is_a_batch_by_rows(model, replica):
    pair = spaces.Tuple([spaces.Discrete(3)] * 2)
    config = through(ppo(Diary, {"observations": pair, "actions": VECTOR}), FlattenObservations)
    diary, _ = train_and_watch(config, Path("pairs").absolute())
    one = replica(model.add_checkpoint(Path("pairs")))
    for count in (1, 2, 3):
        reply = one.post({"obs": [step[1] for step in diary[:count]]})
        assert_same(reply["action"], [plain(step[3]) for step in diary[:count]])
    assert "3 part(s)" in one.post({"obs": [0, 1, 2]})["error"]


class CountsIdle(Rewriting):
    def rewritten(self, episode):
        idle = np.sum(episode.get_infos(-1).get("load", 1) == 0)
        return np.float32(episode.get_observations(-1) + idle)


def test_an_infos_lists_are_arrays_again(model, replica):
    checkpoint = save(through(marked_config(Marked), CountsIdle), Path("idle").absolute())
    one = replica(model.add_checkpoint(checkpoint))
    assert one.post({"obs": SEEN, "info": {"load": [0, 4, 0]}})["action"] == [1, 3]


def test_a_reward_for_an_unknown_agent_is_refused(recorded, model, replica):
    checkpoint, diary, _ = recorded("multi-agent past")
    one = replica(model.add_checkpoint(checkpoint))
    state = json.loads(json.dumps(one.post({"obs": diary[0][1]})["state"]), parse_int=float)
    request = {"obs": diary[1][1], "state": state}
    assert_same(one.post(request | {"reward": diary[1][2]})["action"], plain(diary[1][3]))
    assert "reward names ['Red']" in one.post(request | {"reward": {"Red": 1}})["error"]


def test_a_batch_holds_several_versions_and_a_bad_request_spoils_no_other(model, replica, swap):
    one = replica(model.add("tally"))
    old = one.post({"obs": SEEN})["state"]
    swap(one.policy, model.add("tally"))
    replies = one.post_together(
        [
            {"obs": SEEN, "state": old},
            {"obs": SEEN, "state": old | {"arrays": [[1, 2]]}},
            {"obs": [3, 0, 0]},
            {"obs": [np.inf, 0, 0]},
            {"obs": [SEEN, SEEN], "state": [None, old]},
            {"obs": SEEN, "state": old, "episode_start": True},
        ]
    )
    assert [(each["status"], each.get("action"), each["version"]) for each in replies] == [
        (200, [1, 2], 1),
        (400, None, 2),
        (200, [2, 6], 2),
        (422, None, 2),
        (200, [[2, 2], [1, 2]], [2, 1]),
        (200, [2, 2], 2),
    ]
    assert one.batches[1] == 6


def test_a_replica_loads_the_version_of_an_episode_but_none_that_never_held_the_stage(
    model, replica, store
):
    from rl_tracking import promote

    state = replica(model.add("tally")).post({"obs": SEEN})["state"]
    promote("marked", "Production", version=model.add("tally"), tracking_uri=store)
    later = replica(2)
    assert later.post({"obs": SEEN, "state": state})["action"] == [1, 2]
    created = model.client.get_model_version("marked", str(model.add("tally"))).creation_timestamp
    for changes in ({"version": 3, "created": created}, {"created": 5}, {"version": 9}):
        reply = later.post({"obs": SEEN, "state": state | changes})
        assert reply["status"] == 409 and "never held Production" in reply["error"]


def test_a_version_is_dropped_once_its_episodes_are_idle(model, replica, swap, monkeypatch):
    monkeypatch.setattr(_service, "_IDLE_S", 0.2)
    one = replica(model.add("tally"))
    follower, first = one.policy._follower, one.policy._follower.current.id
    model.add("tally")

    async def play():
        state = (await one.send({"obs": SEEN}))["state"]
        swap(one.policy, 2)
        assert follower.loaded(first)
        await asyncio.sleep(0.7)
        assert not follower.loaded(first)
        return await one.send({"obs": SEEN, "state": state})

    assert asyncio.run(play())["action"] == [1, 2]


BAD = [
    (b"", 400, "not JSON"),
    (b"{'obs': [1, 0, 0]}", 400, "not JSON"),
    (b"\x80\x04K\x01.", 400, "not JSON"),  # A pickle
    (b"[" * 100_000, 400, "not JSON"),
    (b" " * 600_000, 413, "over 0.5 MB"),
    (SEEN, 400, "no object"),
    ({}, 400, "no obs"),
    ({"observation": SEEN}, 400, "Unknown key 'observation'"),
    ({"obs": None}, 400, "is None"),
    ({"obs": [1, 0]}, 400, "has shape (2,)"),
    ({"obs": [1, [0], 0]}, 400, "not an array"),
    ({"obs": ["1", "0", "0"]}, 400, "not an array"),
    ({"obs": [1, None, 0]}, 400, "value None"),
    ({"obs": [1, np.nan, 0]}, 400, "value nan"),
    ({"obs": SEEN, "state": "gASVAA=="}, 400, "state is not one"),
    ({"obs": SEEN, "state": {"version": True, "created": 1}}, 400, "state is not one"),
    ({"obs": [SEEN] * 2, "state": {}}, 400, "must be a list"),
    ({"obs": [SEEN] * 2, "state": [None]}, 400, "1 entries for 2"),
    ({"obs": SEEN, "episode_start": False}, 400, "has memory"),
    ({"obs": SEEN, "episode_start": "no"}, 400, "true or false"),
    ({"obs": SEEN, "deterministic": "false"}, 400, "true or false"),
    ({"obs": SEEN, "reward": "x" * 9000}, 400, "one number"),
    ({"obs": SEEN, "reward": 10**400}, 400, "one number"),
    ({"obs": SEEN, "info": 3}, 400, "an object"),
]


def test_bad_input_gets_a_short_4xx_that_names_its_cause(model, replica):
    one = replica(model.add("tally"))
    for body, status, cause in BAD:
        reply = one.post(body)
        assert (reply["status"], reply["version"]) == (status, 1), reply
        assert cause in reply["error"] and len(reply["error"]) < 1100
    assert one.post(b"{}", headers=[(b"content-length", b"500001")])["status"] == 413
    assert one.post(b"", method="GET")["status"] == 405
    assert one.post({"obs": SEEN}, path="/invocations")["status"] == 404
    assert one.post(b"", method="GET", path="/health")["version"] == 1
    for encoding in ("utf-8-sig", "utf-16"):  # As PowerShell sends a file
        assert one.post('{"obs": [1, 0, 0]}\r\n'.encode(encoding))["action"] == [1, 1]


def test_what_a_space_cannot_hold_is_refused_by_name(recorded, model, replica):
    checkpoint, diary, _ = recorded("every space")
    one = replica(model.add_checkpoint(checkpoint))
    for part, value in NOT_HELD:
        reply = one.post({"obs": diary[0][1] | {part: value}})
        assert reply["status"] == 400 and part in reply["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "red", 10**400]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["red", "0"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("case", ["a long past", "multi-agent past", "multi-agent trails"])
def test_no_change_to_a_request_is_a_server_error(case, recorded, model, replica):
    checkpoint, diary, _ = recorded(case)
    one = replica(model.add_checkpoint(checkpoint))
    state = one.post({"obs": diary[0][1]})["state"]
    request = plain({"obs": diary[1][1], "state": state, "reward": diary[1][2], "info": {}})
    paths = {p[:n] for p, _ in tree.flatten_with_path(request) for n in range(1, len(p) + 1)}

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(paths, key=str)), JSON)
    def check(path, value):
        changed = inner = json.loads(json.dumps(request))
        for key in path[:-1]:
            inner = inner[key]
        inner[path[-1]] = value
        reply = one.post(changed)
        assert reply["status"] < 500, reply

    check()


class LooksBackRarely(Rewriting):
    def rewritten(self, episode):
        seen = episode.get_observations(-1)
        return seen + len(episode) if seen[1] > 100 else seen


def test_a_memory_that_shows_late_is_refused_once_and_then_has_a_state(model, replica):
    checkpoint = save(through(marked_config(Marked), LooksBackRarely), Path("rare").absolute())
    one, rare = replica(model.add_checkpoint(checkpoint)), [1, 101, 0]
    assert one.post({"obs": SEEN})["state"] is None
    assert one.post({"obs": rare})["status"] == 409
    state = one.post({"obs": SEEN})["state"]
    assert one.post({"obs": rare, "state": state})["action"] == [1, 2]
