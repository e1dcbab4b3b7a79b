"""The rules alone, on results whose curves are known."""

import json
import math
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from rl_tracking.health import Checkup, History, Settings, findings_from, health_tags, time_spent
from rl_tracking.results import flatten
from tests.support.sick import CLIPPED, SOUND, episodes, results

FLAT = [20] * 12
RISING = [20 + 10 * i for i in range(12)]
DQN = {"qf_loss": 1.0, "qf_max": 50.0, "qf_min": 0.0, "default_optimizer_learning_rate": 0.001}

SAC = {"qf_loss": 1.0, "alpha_value": 1.0, "policy_learning_rate": 3e-5, "qf_learning_rate": 3e-4}


def examined(every_result, params=(), *, ends=True, **settings):
    checkup = Checkup(History(), Settings(dict(params), **settings))
    for result in every_result:
        checkup.read_result(result["num_env_steps_sampled_lifetime"], flatten(result))
    if ends:
        checkup.conclude()
    return checkup


def kinds(*arguments, **options):
    return [finding.kind for finding in examined(*arguments, **options).findings]


def with_runners(every_result, **more):
    for result in every_result:
        result["env_runners"] |= more
        yield result


def test_the_recorded_runs_meet_the_targets():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/health.py"))
    sick, healthy, _ = benchmark["sorted_out"](list(benchmark["recorded"]()))
    assert min(len(sick), len(healthy)) >= 30
    named = [run for run in sick if run["fault"] in benchmark["examined"](run)[0]]
    alarmed = [run for run in healthy if benchmark["examined"](run)[0]]
    assert len(named) >= 0.9 * len(sick) and len(alarmed) <= 0.05 * len(healthy)


def test_a_symptom_explains_a_flat_score_with_its_numbers_and_a_setting():
    [finding] = examined(results(FLAT)).findings
    assert (finding.kind, finding.step) == ("value_clipping", 12_000)
    for part in ("9.8", "400", "3.16", "vf_clip_param=float('inf')", "multiplied by 0.1"):
        assert part in finding.message


@pytest.mark.parametrize(
    ("kind", "learner", "params"),
    [
        ("large_updates", SOUND | {"mean_kl_loss": 0.8}, {}),
        ("large_updates", DQN | {"default_optimizer_learning_rate": 0.1}, {}),
        ("large_updates", SAC | {"qf_learning_rate": 1.0}, {}),
        ("small_updates", SAC | {"policy_learning_rate": 1e-7}, {}),
        ("small_updates", CLIPPED | {"default_optimizer_learning_rate": 1e-7}, {}),
        ("small_updates", SOUND | {"mean_kl_loss": 1e-9}, {}),
        ("entropy", SOUND | {"curr_entropy_coeff": 1.0}, {}),
        ("value_clipping", CLIPPED | {"vf_loss": 98.0}, {"vf_clip_param": "100.0"}),
        ("q_divergence", DQN | {"qf_max": 5000.0}, {}),
    ],
)
def test_each_symptom_speaks_alone_and_only_of_a_run_that_does_not_learn(kind, learner, params):
    scale = {"reward_min": 0, "reward_max": 1, "observation": 1}
    assert kinds(with_runners(results(FLAT, learner), scale=scale), params) == [kind]
    assert kinds(with_runners(results(RISING, learner), scale=scale), params) == []


def test_a_flat_run_without_a_symptom_gets_no_guess():
    assert kinds(results(FLAT, SOUND)) == []
    assert kinds(results(FLAT, SOUND | {"mean_kl_loss": 0.0})) == []  # use_kl_loss=False
    scale = {"reward_min": 0, "reward_max": 1}  # So returns reach 1 / (1 - 0.99).
    assert kinds(with_runners(results(FLAT, DQN | {"qf_max": 99.0}), scale=scale)) == []


def test_a_solved_task_gets_nothing():
    still = CLIPPED | {"entropy": 0.0, "mean_kl_loss": 1e-9}
    assert kinds(results([500] * 12, still, spread=0)) == []
    assert kinds(results(FLAT, still), {"warm_start_from": "models:/m/1"}) == []
    assert kinds(results(FLAT, still, first=101)) == []
    assert kinds(results([0] * 12, SOUND, spread=0)) == ["no_reward"]


def test_one_disaster_does_not_make_a_random_policy_look_solved():
    every = list(results(FLAT))
    every[3]["env_runners"]["episodes"]["return_min"] = -500
    assert kinds(every) == ["value_clipping"]


def test_a_large_rise_in_much_noise_is_not_called_flat():
    every = list(results([2, *[9] * 11], spread=0))
    for result in every:
        result["env_runners"]["episodes"]["return_std"] = 15  # An error of 3.4 for each result
    assert kinds(every) == []


def test_a_run_that_never_updated_is_told_that_at_its_end():
    waiting = {"learners": {}, "replay_buffer": {"num_env_steps_stored": 500}}
    every = list(with_runners(results([20] * 60, **waiting), scale={"observation": 900}))
    assert kinds(every, ends=False) == []
    [finding] = examined(every).findings
    assert "num_steps_sampled_before_learning_starts" in finding.message


def test_rewards_that_are_shaped_are_not_judged_by_their_size():
    tiny, shaped = {"reward_min": 0, "reward_max": 1e-5}, {"shaping": {"shaped_reward_mean": 1.0}}
    assert kinds(with_runners(results(FLAT, SOUND), scale=tiny)) == ["no_reward"]
    assert kinds(with_runners(results(FLAT, SOUND | shaped), scale=tiny)) == []
    large = DQN | {"qf_max": 5000.0}
    assert kinds(results(FLAT, large), {"gamma": 1}) == ["q_divergence"]
    assert kinds(results(FLAT, large | shaped), {"gamma": 1}) == []


def test_a_smoke_test_gets_nothing():
    assert kinds(results(FLAT[:7])) == []


@pytest.mark.parametrize("before", [[-40, -20, -10, -5, -5, -5], [-5] * 6])
def test_a_fall_for_good_is_a_collapse_and_a_dip_is_none(before):
    [finding] = examined(results([*before, *[-72] * 6], SOUND, spread=2)).findings
    assert finding.kind == "collapse"
    assert [round(float(finding.message.split()[i].strip(","))) for i in (5, 10)] == [-5, -72]
    assert kinds(results([*before, -72, -72, -72, -5, -5, -5], SOUND, spread=2)) == []


def test_a_long_run_speaks_before_its_end_and_takes_it_back_when_it_learns():
    assert kinds(results([20] * 40), ends=False) == []
    assert kinds(results([20] * 50), ends=False) == ["value_clipping"]
    assert kinds(results([20] * 50 + RISING * 2), ends=False) == []


def test_a_custom_score_counts_in_its_direction():
    key = "env_runners/custom_metrics/cost_mean"

    def run(costs):
        for result, cost in zip(results(FLAT), costs, strict=True):
            result["env_runners"]["custom_metrics"] = {"cost_mean": cost}
            yield result

    falling = [120 - 10 * i for i in range(12)]
    assert kinds(run(falling), metric=key, mode="min") == []
    assert "value_clipping" in kinds(run(falling), metric=key, mode="max")


def two_modules(first, second, **extra):
    for result, a, b in zip(
        results(map(sum, zip(first, second, strict=True))), first, second, strict=True
    ):
        result["learners"] = {"a": CLIPPED, "b": CLIPPED}
        result["env_runners"]["modules"] = {"a": episodes(a, 5) | extra, "b": episodes(b, 5)}
        yield result


def test_each_module_is_judged_by_its_own_return():
    [finding] = examined(two_modules(RISING, FLAT)).findings
    assert finding.kind == "value_clipping" and "module 'b'" in finding.message
    unpaid = list(two_modules(RISING, FLAT))
    for result in unpaid:
        result["env_runners"]["modules"]["b"] = episodes(0, 0)
    [finding] = examined(unpaid).findings
    assert finding.kind == "no_reward" and "module 'b'" in finding.message


def test_the_other_side_of_a_game_is_no_sickness():
    losing = [-value for value in RISING]
    assert kinds(two_modules(FLAT, FLAT, win_rate=0.5)) == []
    assert kinds(two_modules([2 * value for value in RISING], losing)) == []
    assert kinds(results(FLAT), has_changing_opponents=True) == []


def test_episodes_that_never_end():
    assert kinds(with_runners(results(FLAT), episodes={"count": 0})) == ["no_episodes"]
    sixteen = {"num_envs_per_env_runner": 16}  # Each has taken 750 steps.
    assert kinds(with_runners(results(FLAT), episodes={"count": 0}), sixteen) == []
    offline = ({k: v for k, v in each.items() if k != "env_runners"} for each in results(FLAT))
    assert kinds(offline) == []


def test_a_nan_loss_is_a_fact_unless_the_module_got_no_update():
    broken = SOUND | {"policy_loss": math.nan, "total_loss": math.nan}
    [finding] = examined(results([20], broken), ends=False).findings
    assert finding.kind == "not_finite" and "policy_loss is NaN" in finding.message
    for trained in (0, math.nan):
        assert kinds(results([20], broken | {"num_module_steps_trained": trained})) == []
    assert kinds(results([20], SOUND | {"vf_explained_var": math.nan})) == []


def test_what_a_runner_saw_replaces_what_followed_from_it():
    checkup = examined(results([20], SOUND | {"total_loss": math.inf}))
    checkup.read_clues({"not_finite": "observation/lidar/2"})
    [finding] = checkup.findings
    assert "observation['lidar'][2]" in finding.message


def test_a_dead_runner_is_lost_and_its_nan_losses_are_not_blamed():
    padded = dict.fromkeys(SOUND, math.nan)
    every = [
        *results([20], SOUND, fault_tolerance={"num_healthy_workers": 2}),
        *results([20], padded, first=2),
    ]
    [finding] = examined(every, ends=False).findings
    assert (finding.kind, finding.step) == ("lost_runners", 2000) and "2 of 2" in finding.message


def memory_kinds(
    megabytes, *, ends=True, role="env_runners/", free=8000, learner=SOUND, params=(), **more
):
    checkup = Checkup(History(), Settings(dict(params)))
    every = results([20] * len(megabytes), learner, **more)
    for index, (used, result) in enumerate(zip(megabytes, every, strict=True)):
        checkup.read_result(index, flatten(result))
        load = {"memory_usage_megabytes": used, "memory_free_megabytes": free}
        checkup.read_load(10.0 * index, {f"system/{role}{k}": v for k, v in load.items()})
    if ends:
        checkup.conclude()
    return [(each.kind, each.message) for each in checkup.history.facts]


def test_memory_that_will_run_out():
    leak = [500 + 50 * i for i in range(20)]
    [(kind, message)] = memory_kinds(leak)
    assert kind == "memory_growth" and "remote env runners" in message
    assert "27 min" in message  # 8,000 MB at 5 MB a second
    assert memory_kinds(leak, ends=False) and not memory_kinds(leak, free=10**6)
    assert memory_kinds([*leak, *[leak[-1]] * 25]) == []  # It was a cache.
    assert memory_kinds([500, 900, 1200, 1300, *[1310] * 16]) == []
    assert memory_kinds([500] * 300 + [500 + 5 * i for i in range(200)], ends=False)  # A late leak
    assert memory_kinds([500] * 10 + [1500] * 10) == []


def test_a_replay_buffer_that_fills_is_no_leak_unless_it_cannot_fit():
    filling = {"role": "", "learner": DQN, "replay_buffer": {"num_env_steps_stored": 1}}
    growth = [500 + 50 * i for i in range(20)]  # 50 kB a step
    assert memory_kinds(growth, **filling) == memory_kinds(growth, first=900, **filling) == []
    [(_, message)] = memory_kinds(growth, params={"replay_buffer_config/capacity": 1e6}, **filling)
    [(_, full)] = memory_kinds(growth, params={"replay_buffer_config/capacity": 5000}, **filling)
    assert "keeps something of every step" in full
    assert "replay buffer" in message and "capacity of 80000" in message


@given(st.integers(0, 10**6), st.integers(8, 200), st.floats(0.01, 100))
def test_a_run_that_learns_gets_nothing_and_its_history_stays_small(seed, length, scale):
    curve = [scale * (20 + 100 * min(1, 2 * i / length)) for i in range(length)]
    checkup = examined(results(curve, spread=10 * scale, seed=seed))
    assert checkup.findings == []
    assert len(TypeAdapter(History).dump_json(checkup.history)) < 9000


@given(st.lists(st.floats(), min_size=9, max_size=9), st.sampled_from([CLIPPED, DQN]))
def test_no_number_makes_a_rule_raise(numbers, learner):
    every = list(results(FLAT[:9], learner))
    for result, number in zip(every, numbers, strict=True):
        result["learners"] = {"default_policy": dict.fromkeys(learner, number)}
        result["env_runners"] = {
            "episodes": dict.fromkeys(episodes(0, 0), number),
            "scale": dict.fromkeys(["observation", "reward_min", "reward_max"], number),
        }
        result["fault_tolerance"] = {"num_healthy_workers": number}
    assert all(finding.message for finding in examined(every).findings)


def test_a_leagues_findings_fit_into_a_tag_with_each_kind():
    every = list(results(FLAT))
    for result in every:
        result["learners"] = {f"player {i}": CLIPPED for i in range(60)}
        result["learners"]["last"] = CLIPPED | {"mean_kl_loss": 2.0}
    tags = health_tags(examined(every).findings, has_failed=False)
    assert tags["health"] == "value_clipping, large_updates" and len(json.dumps(tags)) < 5600
    assert {each.kind for each in findings_from(tags)} == {"value_clipping", "large_updates"}


def test_a_cache_that_is_full_shortly_before_the_end_is_no_leak():
    checkup = examined(results([20], SOUND), ends=False)
    for second in (0, 1, 2, 3, 4, 5, 7, 9, 11, 14, 18, 21):  # Samples come ever less often.
        used = {"system/memory_usage_megabytes": 380 + 20 * min(second, 14)}
        checkup.read_load(second, used | {"system/memory_free_megabytes": 8000})
    checkup.conclude()
    assert checkup.findings == []


def test_the_time_that_no_runner_sampled_is_learning():
    evaluation = {"env_runners": {"seconds": {"env": 0.5, "inference": 0.5}}}
    every = results(FLAT[:3], time_this_iter_s=10.0, evaluation=evaluation)
    history = examined(with_runners(every, seconds={"env": 5.0, "inference": 1.0})).history
    spent = "env 50%, inference 10%, learning 30%, evaluation 10%, of 30 s"
    assert time_spent(history, Settings({})) == spent
    parallel = Settings({"evaluation_parallel_to_training": "True"})
    assert time_spent(history, parallel) == "env 50%, inference 10%, learning 40%, of 30 s"
