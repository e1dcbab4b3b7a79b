"""What a new algorithm takes from its parent, and what stays its own."""

import pickle
import shutil

import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner

from rl_tracking import ArgumentError, load_model, shape_rewards, warm_start
from tests.support.acting_checkpoints import ppo, save, small, team
from tests.support.acting_envs import STEPS, VECTOR, Diary
from tests.support.sweeps import warnings

pytestmark = pytest.mark.slow

FAR = {"observations": spaces.Box(995, 1005, (3,), np.float32), "actions": VECTOR}


def filtered(env_config=FAR, **model):
    config = ppo(Diary, env_config, **model)
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def sac():
    config = small(SACConfig(), Diary, {"actions": VECTOR})
    return config.training(
        train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=0
    ).env_runners(rollout_fragment_length=16)


@pytest.fixture(scope="module")
def parent(ray_session, tmp_path_factory):
    return save(filtered().training(lr=0.01), tmp_path_factory.mktemp("parent"), train=True)


@pytest.fixture
def build(ray_session):
    built = []
    yield lambda config: built.append(config.debugging(seed=7).build_algo()) or built[-1]
    for algo in built:
        algo.stop()


def first_steps(runner):
    """What a runner's env saw and got, when it acts greedily and its filter stays as it is."""
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    runner.sample(num_timesteps=STEPS, explore=False)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = True
    return runner.env.unwrapped.envs[0].unwrapped.entries[-STEPS:]


def assert_acts_as(checkpoint, *groups):
    policy = load_model(checkpoint)
    for group in groups:
        for steps in group.foreach_env_runner(first_steps):
            assert len(steps) == STEPS
            for _, observation, _, action in steps:
                expected = policy.predict(observation)[0]
                tree.map_structure(
                    lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), action, expected
                )


def learner_state(algo):
    return algo.learner_group.get_state()["learner"]


def rates(algo):
    optimizers = learner_state(algo)["optimizer"].items()
    return {name: float(each["state"]["param_groups"][0]["lr"]) for name, each in optimizers}


def updates(algo):
    optimizers = learner_state(algo)["optimizer"].values()
    return {int(one["step"]) for each in optimizers for one in each["state"]["state"].values()}


def assert_same(one, other):
    tree.map_structure(np.testing.assert_array_equal, one, other)


@pytest.mark.oldest
def test_ppo_with_a_filter_acts_as_its_parent_and_learns_at_its_own_rate(parent, build, caplog):
    config = filtered().training(lr=0.0).evaluation(evaluation_interval=5)
    assert warm_start(config, parent) is config
    algo = build(config)
    assert_acts_as(parent, algo.env_runner_group, algo.eval_env_runner_group)
    assert updates(algo) == {2}
    before, result = learner_state(algo)["rl_module"], algo.train()
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (
        1,
        48 + STEPS,
    )
    assert min(updates(algo)) > 2 and set(rates(algo).values()) == {0}
    assert_same(learner_state(algo)["rl_module"], before)
    assert warnings(caplog) == []


def test_remote_runners_and_learners_start_from_it_and_count_its_filter_once(parent, build):
    def seen(state):
        return state["MeanStdFilter"][None]["running_stats"][0]["num_pushes"]

    config = filtered().env_runners(num_env_runners=2, create_local_env_runner=False)
    algo = build(warm_start(config.learners(num_learners=1).training(lr=1e-6), parent))
    assert_acts_as(parent, algo.env_runner_group)
    assert set(rates(algo).values()) == {1e-6} and updates(algo) == {2}
    before = seen(algo.env_to_module_connector.get_state())
    algo.train()
    assert before > 40 and 40 < seen(algo.env_to_module_connector.get_state()) - before < 70


@pytest.mark.oldest
def test_sac_keeps_its_critics_and_targets(build, tmp_path):
    first = build(sac())
    first.train()
    first.save_to_path(tmp_path / "sac")
    algo = build(warm_start(sac().training(actor_lr=0.125, critic_lr=0.25), tmp_path / "sac"))
    assert_acts_as(tmp_path / "sac", algo.env_runner_group)
    assert_same(learner_state(algo)["rl_module"], learner_state(first)["rl_module"])
    assert updates(algo) == updates(first) != set()
    algo.train()
    assert (rates(algo)["default_policy_policy"], rates(algo)["default_policy_qf"]) == (0.125, 0.25)


@pytest.mark.oldest
@pytest.mark.parametrize("config", [team, lambda: PPOConfig().env_runners(num_env_runners=0)])
def test_each_module_and_each_agents_filter_goes_on(players, build, config):
    config = config().training(
        lr=0.125, train_batch_size_per_learner=24, minibatch_size=24, num_epochs=1
    )
    algo = build(warm_start(config, players.team()))
    assert_acts_as(players.team(), algo.env_runner_group)
    algo.train()
    assert rates(algo) == {"cold_default_optimizer": 0.125, "warm_default_optimizer": 0.125}


def test_a_module_that_the_parent_lacks_starts_untrained(players, build, caplog):
    config = team().multi_agent(
        policies={"warm", "new"},
        policy_mapping_fn=lambda a, *_, **__: "new" if a == "blue" else "warm",
    )
    build(warm_start(config, players.team())).train()
    assert "It has no module new, which starts untrained" in "".join(warnings(caplog))


def test_the_optimizer_can_start_anew(parent, build):
    algo = build(warm_start(filtered(), parent, optimizer=False))
    assert_acts_as(parent, algo.env_runner_group)
    assert updates(algo) == set()


def test_another_algorithm_with_the_same_network_gets_targets_from_it(parent, build):
    algo = build(warm_start(small(APPOConfig(), Diary, FAR).learners(num_learners=0), parent))
    assert_acts_as(parent, algo.env_runner_group)
    pairs = algo.learner_group._learner.module["default_policy"].get_target_network_pairs()
    for main, target in pairs:
        assert_same(*([p.detach().numpy() for p in net.parameters()] for net in (main, target)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            lambda: filtered(fcnet_hiddens=[16]),
            r"has the shape \(8, 3\), and this one's has \(16, 3\)",
        ),
        (lambda: filtered(fcnet_hiddens=[8, 8]), "it has no weights for encoder"),
        (lambda: filtered(fcnet_activation="relu"), "has the layers .*Tanh.*ReLU"),
        (lambda: filtered(FAR | {"observations": spaces.Box(0, 1, (4,))}), "Its observation space"),
        (lambda: filtered(FAR | {"actions": spaces.Discrete(6)}), r"this env's is Discrete\(6\)"),
        (lambda: filtered().env_runners(env_to_module_connector=lambda *_: []), "MeanStdFilter"),
        (team, "Its modules are default_policy"),
    ],
)
def test_what_does_not_fit_is_named_before_training(parent, config, message):
    with pytest.raises(ArgumentError, match=f"cannot train on from {parent}.*{message}"):
        warm_start(config(), parent).build_algo()


def test_a_restore_replaces_all_of_it_and_needs_no_parent(parent, build, tmp_path):
    source = shutil.copytree(parent, tmp_path / "parent")
    config = warm_start(filtered().training(lr=0.01), source)
    first = build(config)
    first.train()
    first.save_to_path(tmp_path / "child")
    shutil.rmtree(source)
    orphan = pickle.loads(pickle.dumps(config.callbacks_on_algorithm_init))
    orphan[0]._shipped = None  # As on a new cluster
    lost = build(config.copy().callbacks(on_algorithm_init=orphan))
    with pytest.raises(Exception, match="cannot be read to train on from"):
        lost.train()
    for algo in (lost, build(config)):
        algo.restore_from_path(tmp_path / "child")
        assert_acts_as(tmp_path / "child", algo.env_runner_group)
        assert algo.train()["training_iteration"] == 2
    again = Algorithm.from_checkpoint(str(tmp_path / "child"))
    assert_same(learner_state(again)["rl_module"], learner_state(first)["rl_module"])
    again.stop()


def test_bad_arguments_leave_the_config_as_it_was(parent):
    config = filtered()
    with pytest.raises(ArgumentError, match="takes an AlgorithmConfig"):
        warm_start(config.to_dict(), parent)
    with pytest.raises(ArgumentError, match="give True or False"):
        warm_start(config, parent, optimizer="no")
    with pytest.raises(LookupError, match="no checkpoint at"):
        warm_start(config, "typo")
    assert config.callbacks_on_algorithm_init is None


def test_the_users_own_multi_agent_settings_stay(players):
    config = warm_start(PPOConfig().multi_agent(policies_to_train=["cold"]), players.team())
    assert (set(config.policies), config.policies_to_train) == ({"warm", "cold"}, ["cold"])
    config = warm_start(PPOConfig().multi_agent(policy_mapping_fn=max), players.team())
    assert config.policy_mapping_fn is max


def test_both_halves_of_frame_stacking_are_taken_and_reward_shaping_is_not(build, tmp_path):
    images = {"observations": spaces.Box(0, 1, (4, 4, 1))}
    config = ppo(Diary, images, conv_filters=[[2, 2, 1]]).env_runners(
        env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=2)
    )
    config.learners(learner_connector=lambda *_: FrameStackingLearner(num_frames=2))
    save(shape_rewards(config, lambda episode: 1 / 0), tmp_path / "stacked")
    shaped = []

    def shaper(episode):
        return shaped.append(1) or episode.get_rewards()

    build(warm_start(ppo(Diary, images, conv_filters=[[2, 2, 1]]), tmp_path / "stacked")).train()
    build(
        warm_start(
            shape_rewards(ppo(Diary, images, conv_filters=[[2, 2, 1]]), shaper),
            tmp_path / "stacked",
        )
    ).train()
    assert shaped


def test_a_setting_of_the_algorithm_that_shapes_the_network_is_named(ray_session, tmp_path):
    save(small(DQNConfig(), Diary).training(dueling=False), tmp_path / "dqn")
    with pytest.raises(ArgumentError, match=r"It has dueling=False \(here True\)"):
        warm_start(DQNConfig(), tmp_path / "dqn").build_algo()
    with pytest.raises(ArgumentError, match="It is a DefaultDQNTorchRLModule"):
        warm_start(ppo(Diary), tmp_path / "dqn").build_algo()
