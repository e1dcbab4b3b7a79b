"""What a new algorithm takes from its parent, and what stays its own."""

import pickle
import re
import shutil
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray import cloudpickle, tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner

from rl_tracking import ArgumentError, load_model, save_model, shape_rewards, warm_start
from tests.support.acting_checkpoints import ppo, save, small, team
from tests.support.acting_envs import STEPS, VECTOR, Diary
from tests.support.sweeps import warnings

pytestmark = pytest.mark.slow  # Each builds and trains several algorithms.

FAR = {"observations": spaces.Box(995, 1005, (3,), np.float32), "actions": VECTOR}


def filtered(env_config=FAR, **model):
    config = ppo(Diary, env_config, **model)
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def sac():
    config = small(SACConfig(), Diary, {"actions": VECTOR})
    return config.training(
        train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=0
    ).env_runners(rollout_fragment_length=16)


@pytest.fixture
def parent(built_once):
    config = filtered().training(lr=0.01)
    return built_once("filtered parent", lambda folder: save(config, folder, train=True))


@pytest.fixture
def build(build):
    """With another seed than the parent's, so that only a warm start makes their weights equal."""
    return lambda config: build(config.debugging(seed=7))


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
        (lambda: filtered(FAR | {"actions": spaces.Box(-5, 6, (3,))}), "RescaleAction"),
        (team, "Its modules are default_policy"),
    ],
)
def test_what_does_not_fit_is_named_before_training(parent, build, config, message):
    with pytest.raises(ArgumentError, match=f"cannot train on from {parent}.*{message}"):
        build(warm_start(config(), parent))


def test_a_restore_replaces_all_of_it_and_needs_no_parent(ray_session, parent, build, tmp_path):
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


def test_a_setting_that_shapes_the_network_is_taken_or_named(build, tmp_path):
    shape = {"dueling": False, "num_atoms": 5, "v_min": -3.0, "v_max": 40.0}
    save(small(DQNConfig(), Diary).training(**shape), tmp_path / "dqn")
    algo = build(warm_start(DQNConfig(), tmp_path / "dqn"))
    assert {name: algo.config[name] for name in shape} == shape
    assert_acts_as(tmp_path / "dqn", algo.env_runner_group)
    with pytest.raises(ArgumentError, match=r"It has num_atoms=5 \(here 7\)"):
        build(warm_start(DQNConfig().training(num_atoms=7), tmp_path / "dqn"))
    with pytest.raises(ArgumentError, match="It is a DefaultDQNTorchRLModule"):
        build(warm_start(ppo(Diary), tmp_path / "dqn"))


def temperature(algo):
    return algo.learner_group._learner.curr_log_alpha["default_policy"].exp().item()


@pytest.mark.oldest
def test_sacs_temperature_goes_on_unless_the_config_sets_another(build, tmp_path, capsys):
    first = build(sac().training(initial_alpha=0.5, alpha_lr=0.1))
    *_, result = (first.train() for _ in range(4))
    first.save_to_path(tmp_path / "sac")
    reported = result["learners"]["default_policy"]["alpha_value"]
    assert reported < 0.45
    for initial, expected in (({}, reported), ({"initial_alpha": 0.5}, reported)):
        algo = build(warm_start(sac().training(alpha_lr=0.1, **initial), tmp_path / "sac"))
        assert temperature(algo) == pytest.approx(expected)
        said = f"initial_alpha={expected:.3g} (in place of {initial.get('initial_alpha', 1)})."
        assert said in capsys.readouterr().err
    algo.train()
    assert 0.8 * reported < temperature(algo) < 0.95 * reported  # Its optimiser still moves it.
    algo = build(warm_start(sac().training(initial_alpha=3.0), tmp_path / "sac"))
    assert temperature(algo) == pytest.approx(3)
    assert "in place of" not in capsys.readouterr().err


def test_each_modules_kl_coefficient_goes_on(build, tmp_path, capsys):
    def coefficients(algo):
        variables = algo.learner_group._learner.curr_kl_coeffs_per_module
        return [variables[name].item() for name in ("warm", "cold")]

    own = {"cold": PPOConfig.overrides(kl_coeff=3.0)}
    first = build(team().multi_agent(algorithm_config_overrides_per_module=own))
    first.train()
    first.save_to_path(tmp_path / "team")
    assert coefficients(first) == pytest.approx([0.1, 1.5])  # Halved, since one update moves little
    assert coefficients(build(warm_start(team(), tmp_path / "team"))) == coefficients(first)

    def carried(config):
        warm_start(config, tmp_path / "team")
        return re.findall(
            r"kl_coeff=(\S+) for '(\w+)' \(in place of (.*?)\)", capsys.readouterr().err
        )

    capsys.readouterr()
    cold, warm = ("1.5", "cold", "0.2"), ("0.1", "warm", "0.2")
    assert carried(team().training(kl_coeff=0.2)) == [cold, warm]
    assert carried(team().multi_agent(policies={"warm"})) == [warm]
    searched = team().training(kl_coeff=tune.grid_search([0.2, 9]))
    assert carried(searched) == [("1.5", "cold", "0.2 or 3"), warm]
    anew = team().multi_agent(algorithm_config_overrides_per_module={"cold": {"kl_coeff": 7.0}})
    assert carried(anew) == [warm]
    assert coefficients(build(anew)) == pytest.approx([0.1, 7])


def test_one_line_names_the_settings_that_differ(tmp_path, capsys):
    def config(**env_config):
        own = ppo(Diary, {"api_key": "hunter2-of-the-author", "site": "north"} | env_config)
        return own.training(gamma=0.9, lr=[[0, 0.1], [100, 0.2]])

    def line(config):
        capsys.readouterr()
        warm_start(config, tmp_path / "parent")
        (said,) = capsys.readouterr().err.splitlines()
        assert "hunter" not in said
        return said.partition("differs from it: ")[2]

    save(shape_rewards(config(), np.ones_like), tmp_path / "parent")
    assert line(shape_rewards(config(), np.ones_like).env_runners(num_env_runners=3)) == ""
    assert line(config(site="south")) == (
        "env_config/site, shaping=None (was shape_rewards(ones_like))."
    )
    said = line(PPOConfig().training(clip_param=tune.grid_search([0.1, 0.2])))
    for phrase in (
        "gamma=0.99 (was 0.9)",
        "lr=5e-05 (was [[0, 0.1], [100, 0.2]])",
        "train_batch_size_per_learner=None (was 48)",
        "num_epochs=30 (was 1)",
        "clip_param=grid_search([0.1, 0.2]) (was 0.3)",
    ):
        assert phrase in said


def test_a_withheld_secret_is_no_difference_but_what_stands_beside_it_is(tmp_path, capsys):
    def config(accept="csv", last_day=99):
        headers = [["Authorization", "Bearer made-up-7731xQ"], ["Accept", accept]]
        login = SimpleNamespace(user="me", password="made-up-4711zL")
        return ppo(Diary, {"headers": headers, "login": login, "days": [*range(50), last_day]})

    def differences(config):
        capsys.readouterr()
        warm_start(config, tmp_path / "model")
        return capsys.readouterr().err.partition("differs from it: ")[2].strip()

    save_model(save(config(), tmp_path / "parent"), tmp_path / "model")
    assert differences(config()) == ""
    assert differences(config("json", 70)) == "env_config/headers, env_config/days."


@pytest.mark.parametrize(
    "config",
    [
        sac,
        team,
        *(lambda c=c: small(c(), Diary).learners(num_learners=0) for c in (DQNConfig, APPOConfig)),
    ],
)
def test_the_same_config_differs_in_nothing(tmp_path, capsys, config):
    warm_start(config(), save(config(), tmp_path / "parent"))
    assert f"New trials start from {tmp_path / 'parent'}.\n" in capsys.readouterr().err


def test_unscaled_actions_stay_unscaled_whatever_the_bounds(build, tmp_path, caplog):
    config = ppo(Diary, {"actions": VECTOR}).environment(normalize_actions=False, clip_actions=True)
    save(config, tmp_path / "raw")
    algo = build(warm_start(ppo(Diary, {"actions": spaces.Box(-50, 90, (3,))}), tmp_path / "raw"))
    assert_acts_as(tmp_path / "raw", algo.env_runner_group)
    assert warnings(caplog) == []


def test_the_fix_that_the_error_names_for_other_bounds_works(parent, build):
    def wider(config):
        env = Diary(FAR | {"actions": spaces.Box(-10, 10, (3,))})
        return gym.wrappers.RescaleAction(env, VECTOR.low, VECTOR.high)

    tune.register_env("wider", wider)
    algo = build(warm_start(filtered().environment("wider"), parent))
    _, observation, _, action = first_steps(algo.env_runner)[0]
    np.testing.assert_allclose(action, 2 * load_model(parent).predict(observation)[0], atol=1e-4)


def test_the_versions_env_is_prepared_by_its_callback(build, tmp_path):
    class Prepares(RLlibCallback):
        def on_environment_created(self, *, env, **_):
            env.unwrapped.envs[0].unwrapped.season = "winter"

        def on_train_result(self, **_):
            raise AssertionError("the author's other hooks are not taken")

    save(ppo(Diary).callbacks(Prepares), tmp_path / "parent")
    config = small(ppo(Diary), None)
    algo = build(warm_start(config, tmp_path / "parent"))
    algo.train()
    assert algo.env_runner.env.unwrapped.envs[0].unwrapped.season == "winter"


@pytest.mark.oldest
def test_a_later_callback_runs_after_the_warm_start(parent, build, tmp_path):
    def note(*, algorithm, **_):
        algorithm.updates_at_init = updates(algorithm)

    config = pickle.loads(cloudpickle.dumps(warm_start(filtered(), parent)))
    config = config.copy().callbacks(on_algorithm_init=print).callbacks(on_algorithm_init=note)
    algo = build(config)
    assert algo.updates_at_init == {2} and len(config.callbacks_on_algorithm_init) == 2
    assert_acts_as(parent, algo.env_runner_group)
    algo.save_to_path(tmp_path / "child")
    assert type(algo.config) is PPOConfig
    assert not [f for f in (tmp_path / "child").rglob("*.pkl") if b"_keeping" in f.read_bytes()]
