"""Loaded policies of multi-agent envs: who plays, the loop, and pyfunc."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from gymnasium.spaces import Box
from mlflow.models import ModelSignature
from mlflow.pyfunc.scoring_server import _parse_json_data
from mlflow.types import Schema, TensorSpec
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec

from rl_tracking import ArgumentError, load_best_model, load_model, log_model, save_model
from rl_tracking.cli import main
from rl_tracking.policy import load_inference
from tests.support.acting_checkpoints import ppo, save
from tests.support.games import Bids, Chance, Noughts, game, seated

BOTH = {"red": [0.0], "blue": [0.0]}


def bids(policy, agent, episodes=40):
    return {int(policy.predict({agent: [0.0]})[0][agent]) for _ in range(episodes)}


@pytest.mark.oldest
def test_main_makes_every_move_of_a_seat_that_training_drew(games):
    policy = load_model(games.of("bids"))
    assert bids(policy, "red") == bids(policy, "blue") == {5}
    assert len(bids(load_model(games.of("bids"), module="training"), "red")) > 3


def test_a_fixed_mapping_stays_unless_modules_are_named(games):
    def actions(**options):
        return load_model(games.of("fixed"), **options).predict(BOTH)[0]

    assert actions() == {"red": 5, "blue": 1}
    assert actions(module="main") == {"red": 5, "blue": 5}
    assert actions(module={"red": "weak"}) == {"red": 1, "blue": 1}


def test_loading_leaves_the_programs_random_numbers_alone(games):
    checkpoint = games.of("bids")
    before = random.getstate(), np.random.get_state()[1].tolist()
    load_model(checkpoint)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_rule_may_say_which_modules_learn(tmp_path, no_cluster):
    config = game(trained=lambda module, batch=None: module == "main")
    assert bids(load_model(save(config, tmp_path / "rule")), "blue") == {5}


@pytest.mark.parametrize(
    ("template", "module", "message"),
    [
        ("bids", "mian", r"no module 'mian'. Give one of \['main', 'random', 'weak'\]"),
        ("bids", {"green": "main"}, r"'green', out of \['blue', 'red'\]"),
        ("bids", ["main"], "give a module id, or a dict"),
        ("unlike", "main", "not made for the spaces of the agent 'blue'"),
    ],
)
def test_a_wrong_module_names_the_fix(games, template, module, message):
    with pytest.raises(ArgumentError, match=message):
        load_model(games.of(template), module=module)


def test_a_module_keeps_its_own_preprocessing_on_another_seat(tmp_path, no_cluster):
    config = ppo(Noughts).multi_agent(
        policies={"main", "other"},
        policy_mapping_fn=seated(red="main", blue="other"),
        policies_to_train=["main"],
    )
    config.env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True, agent_ids={"red"})
    )
    specs = {
        "main": RLModuleSpec(observation_space=Box(-1, 1, (18,))),
        "other": RLModuleSpec(Chance, Noughts().observation_spaces["blue"]),
    }
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    policy = load_model(save(config, tmp_path / "flat"), module="main")
    for _ in range(10):
        seen = policy.observation_space["red"].sample()
        actions, _ = policy.predict({"red": seen, "blue": seen})
        assert actions["red"] == actions["blue"]


def test_the_fast_path_acts_as_the_connectors_do(games):
    (checkpoint,) = games.ladder("noughts", [3])
    inference, env = load_inference(checkpoint), Noughts()
    lineup = inference.seating.for_acting(None)
    seen, ends = env.reset()[0], {}
    while not ends.get("__all__"):
        fast, full = (inference.begin(seen, {}, None, whole, lineup) for whole in (False, True))
        assert type(fast) is not type(full)
        first, second = inference.act([fast, full], explore=False)
        assert first == second
        seen, _, ends, _, _ = env.step(first)


def test_a_mapping_that_reads_the_episode_is_given_the_real_one(tmp_path, no_cluster):
    def by_arrival(agent, episode, **_):
        return "weak" if episode.env_t else "main"

    config = game(mapping=by_arrival, levels={"main": 5, "weak": 1})
    policy = load_model(save(config, tmp_path / "reading"), module="training")
    first, state = policy.predict({"red": [0]})
    assert (first, policy.predict({"blue": [0]}, state)[0]) == ({"red": 5}, {"blue": 1})


@pytest.mark.parametrize("model", [{}, {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 2}])
def test_the_manuals_loop_gives_a_finished_agent_no_action(tmp_path, no_cluster, model):
    page = (Path(__file__).parents[2] / "docs/games.md").read_text()
    exec(re.search(r"^def play_episode.*?(?=^\S)", page, re.S | re.M)[0], names := {})
    settings = {"rounds": 6, "leaves": 2, "team": True}
    config = ppo(Bids, settings, **model).multi_agent(
        policies={"both"}, policy_mapping_fn=seated(red="both", blue="both")
    )
    checkpoint = save(config, tmp_path / "leaving")
    returns = names["play_episode"](load_model(checkpoint), Bids(settings))  # The env checks.
    played = CliRunner().invoke(main, ["play", str(checkpoint), "--episodes", "1", "--json"])
    (row,) = json.loads(played.stdout)
    assert returns == {agent: row[f"agents/{agent}/return"] for agent in BOTH}


@pytest.mark.oldest
def test_pyfunc_takes_only_the_agent_whose_turn_it_is(games):
    (checkpoint,) = games.ladder("noughts", [3])
    save_model(checkpoint, "model")
    model = mlflow.pyfunc.load_model("model")
    turn = {f"blue/{name}": part[None] for name, part in Noughts().reset()[0]["red"].items()}
    lists = {name: part.tolist() for name, part in turn.items()}
    schema = model.metadata.get_input_schema()
    served = _parse_json_data(json.dumps({"inputs": lists}), model.metadata, schema).data
    for data in (turn, pd.DataFrame(lists), served):
        assert {agent: a.tolist() for agent, a in model.predict(data).items()} == {"blue": [4]}
    for module in ("weak", "blue=weak"):
        assert model.predict(turn, params={"module": module})["blue"].tolist() == [0]
    with pytest.raises(ArgumentError, match=r"missing: \['blue/action_mask'\]"):
        model.predict({"blue/board": turn["blue/board"]})


@pytest.mark.slow
def test_a_new_process_plays_either_seat(games):
    save_model(games.of("bids"), "model")
    program = (
        "import rl_tracking; policy = rl_tracking.load_model('model'); "
        "print({int(policy.predict({a: [0.0]})[0][a]) for a in ['red', 'blue'] * 20})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "{5}"


def test_a_model_with_required_tensors_takes_an_empty_batch_for_a_waiting_agent(games):
    tensors = Schema([TensorSpec(np.dtype("float32"), (-1, 1), agent) for agent in BOTH])
    save_model(games.of("bids"), "model", signature=ModelSignature(tensors))
    turn = {"red": np.zeros((0, 1), "f"), "blue": np.zeros((1, 1), "f")}
    assert list(mlflow.pyfunc.load_model("model").predict(turn)) == ["blue"]


def test_the_card_says_who_plays_and_the_registry_takes_a_module(games, store, client):
    tags = {"score": 1}
    log_model(games.of("bids"), registered_model_name="bids", tags=tags, tracking_uri=store)
    card = client.get_model_version("bids", "1").description
    assert "- Who plays: main, in every seat that training ever gave it" in card
    assert bids(load_best_model("bids", module="weak", tracking_uri=store), "red", 3) == {1}


@pytest.mark.parametrize(
    ("flags", "red"),
    [([], 0), (["--module", "blue=weak"], 8), (["--opponent", "weak", "--seed", "1"], 8)],
)
def test_play_takes_a_module_and_an_opponent(games, flags, red):
    played = CliRunner().invoke(main, ["play", str(games.of("bids")), "--json", *flags])
    assert json.loads(played.stdout)[0]["agents/red/return"] == red
