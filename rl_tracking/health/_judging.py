"""Whether a run's score is bad, and which symptoms then explain it."""

from collections.abc import Iterator

from rl_tracking.health._curve import FEWEST_POINTS, Curve, Trend
from rl_tracking.health._findings import Finding
from rl_tracking.health._history import EVALUATION, RUN, SCORE, TRAINING, History, Series, Settings
from rl_tracking.health._symptoms import Module, symptoms
from rl_tracking.health._wording import amount, of_module

_FEWEST_STEPS = 4000  # A shorter run is a smoke test.
_USUAL_TIME_LIMIT = 1000
_TINY_REWARD = 1e-3
_SHARE_UNREWARDED = 0.75


class Judgement:
    """One look at a run's history."""

    def __init__(self, history: History, settings: Settings) -> None:
        self._history, self._settings = history, settings
        trends = {
            name: curve.trend(began_trained=history.began_trained)
            for name, curve in history.curves.items()
        }
        self._trends = {name: trend for name, trend in trends.items() if trend}
        self._learners = [name for name, own in history.series.items() if _learns(own)]

    def findings(self, *, has_ended: bool) -> Iterator[Finding]:
        history = self._history
        if history.samples_episodes and not history.episodes:
            yield from self._no_episodes()
        is_short = history.results < FEWEST_POINTS or 0 < history.env_steps < _FEWEST_STEPS
        if is_short or not history.samples_episodes:
            return
        if "stored" in history.of(RUN) and not self._learners:
            if has_ended:
                message = (
                    f"No update has happened in {amount(history.env_steps)} env steps. Try a lower "
                    "num_steps_sampled_before_learning_starts, or train for longer."
                )
                yield Finding("small_updates", history.step, message)
            return
        if self._settings.has_changing_opponents or self._is_self_play():
            return  # The score says nothing, since the other side changes too.
        played = [name for name in history.curves if name.startswith("module ")]
        for module in self._learners or [RUN]:
            own = f"module {module}"
            by_module = len(played) > 1 and own in played
            names = [own] if by_module else [TRAINING, EVALUATION, SCORE]
            yield from self._explain(module, by_module, names)

    def _no_episodes(self) -> Iterator[Finding]:
        history = self._history
        has_risen = any(trend.verdict == "rose" for trend in self._trends.values())
        envs = max(1, self._settings.number("num_envs_per_env_runner", 1))
        steps = history.env_steps // (envs * max(1, history.runners.get("", 1)))
        if steps > _USUAL_TIME_LIMIT and not (has_risen or history.began_trained):
            message = (
                f"No training episode has ended in {amount(steps)} steps of each env, so there is "
                "no return to judge or rank by. Unless episodes are longer, the env never sets "
                "terminated or truncated. Try gymnasium.wrappers.TimeLimit."
            )
            yield Finding("no_episodes", history.step, message)

    def _is_contest(self) -> bool:
        curves, total = self._history.curves, self._history.curves.get(TRAINING)
        is_zero = total is not None and max(abs(total.lowest or 0), abs(total.highest or 0)) < 1e-6
        rewards = self._history.of(RUN).get("reward_max")
        is_paid = any(each.highest for name, each in curves.items() if name.startswith("module "))
        is_paid = is_paid or bool(rewards and rewards.highest > 0)
        return "win_rate" in self._history.of(RUN) or (is_zero and is_paid)

    def _is_self_play(self) -> bool:
        played = {name for name in self._history.curves if name.startswith("module ")}
        return self._is_contest() and played <= {f"module {name}" for name in self._learners}

    def _explain(self, module: str, by_module: bool, names: list[str]) -> Iterator[Finding]:
        history = self._history
        trends = {name: self._trends[name] for name in names if name in self._trends}
        verdicts = [trend.verdict for trend in trends.values()]
        # The last of them is what the user goes by, so its fall counts whatever the others do.
        if not trends or ({"rose", "top"} & set(verdicts) and verdicts[-1] != "fell"):
            return
        signs = list(symptoms(Module(history.of(module), history, self._settings)))
        name = next((name for name in reversed(trends) if trends[name].verdict == "fell"), None)
        if name:
            others = (t for other, t in self._trends.items() if by_module and other not in names)
            is_beaten = any(trend.verdict == "rose" for trend in others)
            if is_beaten and all(kind == "value_clipping" for kind, _ in signs):
                return  # Its loss may be another module's gain.
            yield self._collapse(module if by_module else RUN, name, trends[name], signs)
            opening = f"The {self._named(name)} has fallen."
        elif history.began_trained:
            return  # It may have nothing left to learn.
        else:
            name, trend = next(iter(trends.items()))
            start, late = (self._shown(name, each.mean) for each in (trend.start, trend.late))
            opening = (
                f"The {self._named(name)} has not clearly risen: {start} at first, and {late} now."
            )
            curve = history.curves.get(name if by_module else TRAINING)
            if curve and (unrewarded := self._no_reward(curve, module if by_module else RUN)):
                yield Finding("no_reward", history.step, unrewarded, module if by_module else RUN)
                if curve.lowest == curve.highest:  # The critic has nothing to tell apart.
                    signs = [sign for sign in signs if sign[0] != "value_clipping"]
        if not by_module and of_module(module):
            opening += f" In module {module[:60]!r}:"
        for kind, text in signs:
            yield Finding(kind, history.step, f"{opening} {text}", module)

    def _collapse(
        self, module: str, name: str, trend: Trend, signs: list[tuple[str, str]]
    ) -> Finding:
        peak, late = (self._shown(name, each.mean) for each in (trend.peak, trend.late))
        seen = (
            f"The {self._named(name)} fell from {peak} at step {trend.peak.step:,} to {late}, and "
            "has stayed down."
        )
        is_explained = any(kind != "value_clipping" for kind, _ in signs)
        advice = f"See {signs[0][0]} for the likely cause." if is_explained else (
            "Unless the task got harder, the updates probably undid what was learned. Try a third "
            "of the lr, or a schedule that lowers it."
        )  # fmt: skip
        return Finding("collapse", self._history.step, f"{seen} {advice}", module)

    def _no_reward(self, curve: Curve, module: str) -> str | None:
        run = self._history.of(RUN)
        if self._is_contest():
            return None
        if curve.share_at_lowest >= _SHARE_UNREWARDED:
            which = "Each" if curve.lowest == curve.highest else "Almost each"
            return (
                f"{which} of {amount(curve.episodes)} episodes{of_module(module)} had a return of "
                f"{amount(curve.lowest or 0)}, so no action looks better than another. The reward "
                "is probably too sparse to be found. Try rewarding progress with shape_rewards."
            )
        if "reward_min" in run and "reward_max" in run and "shaped" not in run:
            largest = max(run["reward_max"].highest, -run["reward_min"].lowest)
            if 0 < largest < _TINY_REWARD:
                return (
                    f"The return has not risen, and no reward was larger than {amount(largest)}. "
                    "That is lost in the noise of the other losses. Try multiplying rewards by "
                    f"{float(f'{1 / largest:.1g}'):g} with shape_rewards."
                )
        return None

    def _named(self, name: str) -> str:
        if name == SCORE:
            return f"score {self._settings.metric}"
        is_module = name.startswith("module ")
        return f"return{of_module(name.removeprefix('module '))}" if is_module else name

    def _shown(self, name: str, value: float) -> str:
        return amount(-value if name == SCORE and self._settings.mode == "min" else value)


def _learns(series: dict[str, Series]) -> bool:
    return any(name.endswith("loss") or name == "q_max" for name in series)
