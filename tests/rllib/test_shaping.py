import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rl_tracking import ArgumentError, instrument, shape_rewards
from tests.support.known_envs import Bandit, Ledger, Team, sharing_a_module, tiny

ALGORITHMS = ["PPO", "APPO", "IMPALA", "DQN", "SAC"]


def doubled_in_place(episode):
    rewards = episode.get_rewards()
    rewards *= 2
    episode.get_observations()[:] = -1
    return rewards


def spy_on_batches(algo):
    """The batches that leave the learner's connectors, as (step number, reward) rows by module."""
    batches = []

    class Spy(ConnectorV2):
        def __call__(self, *, batch, **kwargs):
            for module, columns in batch.items():
                rewards = np.asarray(columns["rewards"])
                real = np.asarray(columns.get("loss_mask", np.ones(rewards.shape, bool)))
                assert not rewards[~real].any()
                batches.append((module, np.asarray(columns["obs"])[real][:, 0] + 1, rewards[real]))
            return batch

    algo.learner_group.foreach_learner(lambda learner: learner._learner_connector.append(Spy()))
    return batches


def logged(result):
    return result["learners"]["__all_modules__"]["shaping"]


@pytest.mark.parametrize(
    "algorithm", [pytest.param("PPO", marks=pytest.mark.oldest), *ALGORITHMS[1:]]
)
def test_the_learner_gets_shaped_rewards_and_everything_else_stays_raw(build, algorithm):
    space = spaces.Box(-1, 1, (1,)) if algorithm == "SAC" else spaces.Discrete(2)
    config = tiny(algorithm, Ledger, lengths=[15], action_space=space)
    algo = build(instrument(shape_rewards(config, doubled_in_place)))
    batches = spy_on_batches(algo)

    results = [algo.train() for _ in range(2)]

    assert batches
    for _, steps, rewards in batches:
        assert rewards.tolist() == (2 * steps).tolist()  # The env pays the step's number.
    for result in results:
        assert result["checkpoint_score"] == result["env_runners"]["episode_return_mean"] == 120
    if algorithm in ("DQN", "SAC"):
        for episode in algo.local_replay_buffer.episodes:
            assert list(episode.get_rewards()) == list(range(1, len(episode) + 1))
        assert "raw_return_mean" not in logged(results[-1])
        assert logged(results[-1])["shaped_reward_mean"] == pytest.approx(
            2 * logged(results[-1])["raw_reward_mean"]
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_agent_is_shaped_on_its_own(build, algorithm):
    config = tiny(algorithm, Team, cast=[("a", 0, 15, 1), ("b", 0, 12, 10)])
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, _: agent)
    if algorithm in ("DQN", "SAC"):
        config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
    bonus = {"a": 100, "b": 200}
    algo = build(shape_rewards(config, lambda part: part.get_rewards() + bonus[part.agent_id]))
    batches = spy_on_batches(algo)

    results = [algo.train() for _ in range(2)]

    seen = {(module, reward) for module, _, rewards in batches for reward in rewards.tolist()}
    assert seen == {("a", 101), ("b", 210)}
    if algorithm in ("PPO", "DQN", "SAC"):  # The others report their learner's metrics late.
        assert logged(results[-1])["b"]["raw_reward_mean"] == 10
        assert logged(results[-1])["b"]["shaped_reward_mean"] == 210


def test_shaping_flips_the_better_arm_and_the_score_stays_raw(build):
    config = tiny("PPO", Bandit, batch=64, fragment=64).training(lr=0.03, num_epochs=4)
    algo = build(instrument(shape_rewards(config, lambda episode: 5.0 * episode.get_actions())))

    *_, result = (algo.train() for _ in range(6))

    share = result["env_runners"]["actions"]["share"]["1"]
    assert share > 0.9
    assert logged(result)["shaped_return_mean"] == pytest.approx(5 * share)
    assert logged(result)["raw_return_mean"] == pytest.approx(1 - share)
    assert result["checkpoint_score"] == pytest.approx(1 - share)
    logits = algo.get_module().forward_inference({"obs": torch.zeros(1, 1)})["action_dist_inputs"]
    assert logits.argmax() == 1


def test_a_cut_episode_arrives_in_parts_without_the_bootstrap_step(build):
    parts = []

    def note(part):
        assert len(part.get_observations()) == len(part.get_infos()) == len(part) + 1
        parts.append((part.t_started, part.get_rewards().tolist(), bool(part.is_terminated)))
        return list(part.get_rewards())

    build(shape_rewards(tiny("PPO", Ledger, batch=6, fragment=3, lengths=[6]), note)).train()

    assert parts == [(0, [1, 2, 3], False), (3, [4, 5, 6], True)]


class Halve(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes, False):
            halves = [reward / 2 for reward in episode.get_rewards()]
            self.add_n_batch_items(batch, "rewards", halves, len(episode), episode)
        return batch


@pytest.mark.parametrize("kind", ["recurrent", "multi-agent", "replayed"])
def test_it_builds_on_the_users_connector_and_replaces_earlier_shaping(build, kind):
    if kind == "multi-agent":
        config = sharing_a_module(tiny("PPO", Team, cast=[("a", 0, 15, 4), ("b", 3, 9, 4)]))
    elif kind == "replayed":
        config = tiny("DQN", Ledger).training(replay_buffer_config={"type": "EpisodeReplayBuffer"})
    else:
        model = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
        config = tiny("PPO", Ledger).rl_module(model_config=model)
    config.learners(learner_connector=lambda *_: Halve())
    shape_rewards(config, doubled_in_place)
    algo = build(shape_rewards(config, lambda episode: episode.get_rewards() + 1))
    batches = spy_on_batches(algo)

    algo.train()

    assert batches
    for _, steps, rewards in batches:
        paid = np.full(len(steps), 4) if kind == "multi-agent" else steps
        assert rewards.tolist() == (paid / 2 + 1).tolist()


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda episode: episode.get_observations()[:, 0], r"10 here, but returned shape \(11,\)"),
        (lambda episode: None, "returned None"),
        (lambda episode: 1.0, r"returned shape \(\)"),
        (lambda episode: episode, "SingleAgentEpisode that is not a row"),
        (lambda episode: [1] * 9 + [np.nan], "nan for step 9"),
        (lambda episode: [1e300] * 10, "must be finite"),
    ],
)
def test_bad_rewards_are_a_clear_error(build, func, message):
    algo = build(shape_rewards(tiny("PPO", Ledger, batch=10), func))

    with pytest.raises(ArgumentError, match=message):
        algo.train()


def squared_plus_score(episode):
    scores = [info.get("score", 0) for info in episode.get_infos()[1:]]
    return episode.get_rewards() ** 2 + scores


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("agents", ["", "MultiAgent"])
@pytest.mark.parametrize("kind", ["", "Prioritized"])
def test_each_replayed_step_is_shaped_and_has_its_info(build, caplog, kind, agents, n_step):
    if agents:
        config = sharing_a_module(tiny("DQN", Team, cast=[("a", 0, 15, 4), ("b", 0, 15, 4)]))
    else:
        config = tiny("DQN", Ledger, fragment=15, lengths=[15])  # Only its end cuts n steps short.
    buffer = {"type": f"{agents}{kind}EpisodeReplayBuffer", "capacity": 70, "alpha": 1, "beta": 1}
    config.training(n_step=n_step, gamma=0.5, replay_buffer_config=buffer)
    algo = build(shape_rewards(config, squared_plus_score))
    batches = spy_on_batches(algo)

    for _ in range(2):  # The buffer then has dropped its first episodes.
        algo.train()

    def shaped(step):
        return 0 if step > 15 else 16 + 4 * step if agents else step**2 + 2 * step

    assert batches and "rl_tracking" not in caplog.text
    for _, steps, rewards in batches:
        assert rewards.tolist() == [sum(shaped(t + i) / 2**i for i in range(n_step)) for t in steps]


@pytest.mark.slow
def test_n_steps_come_from_their_own_episode_and_reach_a_remote_learner(build):
    def check(episode):
        assert len(episode) == 3 and len(set(episode.get_rewards() - episode.get_actions())) == 1
        return episode.get_rewards() + 1

    class PaysActions(Ledger):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, action + 10 * (len(self.finished) - rest[0]), *rest

    config = tiny("DQN", PaysActions, lengths=[7]).training(n_step=3).learners(num_learners=1)
    means = logged(build(shape_rewards(config, check)).train())

    assert means["shaped_reward_mean"] == pytest.approx(means["raw_reward_mean"] + 1)


def test_training_that_resumes_from_a_checkpoint_still_shapes_each_step(build, tmp_path):
    config = tiny("DQN", Ledger, lengths=[15]).training(n_step=2, gamma=1.0)
    build(shape_rewards(config, lambda part: part.get_rewards() + 100)).save_to_path(tmp_path / "a")
    algo = Algorithm.from_checkpoint(str(tmp_path / "a"))
    batches = spy_on_batches(algo)

    algo.train()
    algo.stop()

    assert batches
    for _, steps, rewards in batches:
        assert rewards.tolist() == (2 * steps + 201).tolist()


def test_a_connector_that_changes_the_sum_of_n_steps_is_a_clear_error(build):
    config = tiny("DQN", Ledger).training(n_step=3).learners(learner_connector=lambda *_: Halve())

    with pytest.raises(ArgumentError, match="changes the sum of n_step rewards"):
        build(shape_rewards(config, doubled_in_place)).train()


def test_setters_that_come_later_leave_the_shaping_in_place(build):
    config = shape_rewards(tiny("DQN", Ledger), squared_plus_score).copy()
    config.learners(learner_connector=lambda *_: 1 / 0).callbacks(on_algorithm_init=lambda **_: 0)
    config.learners(learner_connector=lambda *_: Halve())
    algo = build(type(config)().update_from_dict(config.to_dict()))  # As Tune passes it on
    batches = spy_on_batches(algo)

    algo.train()

    assert batches
    for _, steps, rewards in batches:
        assert rewards.tolist() == ((steps / 2) ** 2 + 2 * steps).tolist()


def test_wrong_arguments_name_the_fix():
    with pytest.raises(ArgumentError, match="one reward per step"):
        shape_rewards(tiny("PPO", Ledger), 0.5)
    bare = tiny("PPO", Ledger).learners(add_default_connectors_to_learner_pipeline=False)
    with pytest.raises(ArgumentError, match="default learner connectors"):
        shape_rewards(bare, doubled_in_place)
