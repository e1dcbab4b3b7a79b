"""Configurations that were trained on several envs, with their scores on one scale."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from rl_tracking.report.data._settings import UNSET, Labels, canonical, numbered
from rl_tracking.report.data._studies import Configuration, Study, settings_of
from rl_tracking.scores import merit, top_k
from rl_tracking.selection import Bootstrap, are_equal, pairs_among


class Scale(NamedTuple):
    """The scores of one env that count as 0 and as 1."""

    zero: float
    one: float

    @classmethod
    def of(cls, configurations: Iterable[Configuration], mode: str) -> "Scale":
        """From where training began, or from a worse end, to the best seed.

        By the ends alone, a tiny gap on an env that all have solved would look huge.
        """
        configurations = list(configurations)
        firsts = [c.scores[trial.run_id].values[0] for c in configurations for trial in c.trials]
        ends = [merit(score, mode) for each in configurations for score in each.finals]
        return cls(merit(min(merit(fmean(firsts), mode), *ends), mode), merit(max(ends), mode))

    def normalised(self, scores: Sequence[float]) -> list[float]:
        if are_equal(self):
            return [0.0] * len(scores)
        return [(score - self.zero) / (self.one - self.zero) for score in scores]


@dataclass
class Recipe:
    """One configuration, as it was trained on each env."""

    label: str
    on_envs: list[Configuration]
    scores: Bootstrap


def shared_configurations(studies: Sequence[Study]) -> dict[str, list[Configuration]]:
    """The configurations that all of the studies rank, by label and with one for each study.

    A setting that is fixed within each env may differ between them. If any were rerun on all envs,
    only those count, with their new seeds.
    """
    names = list(dict.fromkeys(name for study in studies for name in study.varied))

    def shared(by_study: Iterable[Iterable[Configuration]]) -> list[list[Configuration]]:
        first, *others = ({_key(each, names): each for each in own} for own in by_study)
        in_all = (key for key in first if all(key in other for other in others))
        return [[first[key], *(other[key] for other in others)] for key in in_all]

    found = shared([c.new_seeds for c in study.ranked if c.new_seeds] for study in studies)
    found = found or shared(study.first_round for study in studies)
    settings = [dict(zip(names, _texts(each[0], names), strict=True)) for each in found]
    if not found:
        return {}
    labels = Labels(names, settings, studies[0].scored[0].searched)
    named = numbered([labels.of(own) or c[0].label for own, c in zip(settings, found, strict=True)])
    return dict(zip(named, found, strict=True))


def _texts(configuration: Configuration, names: Sequence[str]) -> list[str]:
    settings = settings_of(configuration.trials[0])
    return [settings.get(name, UNSET) for name in names]


def _key(configuration: Configuration, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(canonical, _texts(configuration, names)))


def ranked_recipes(
    shared: dict[str, list[Configuration]], scales: Sequence[Scale], first_stream: int = 0
) -> list[Recipe]:
    """Best first, by the interquartile mean of their normalised scores."""
    recipes = []
    for stream, (label, on_envs) in enumerate(shared.items(), first_stream):
        scores = [scale.normalised(c.finals) for scale, c in zip(scales, on_envs, strict=True)]
        recipes.append(Recipe(label, on_envs, Bootstrap(scores, stream)))
    return top_k(recipes, None, lambda each: each.scores.iqm)


@dataclass
class Suite:
    """A sweep over envs, with the configurations that were trained on all of them."""

    studies: list[Study]
    recipes: list[Recipe]  # Best first

    @property
    def is_rerun(self) -> bool:
        return all(each.first_seeds is None for each in self.recipes[0].on_envs)

    @cached_property
    def p_values(self) -> list[float]:
        """As a study's."""
        best, *others = (each.scores for each in self.recipes)
        return [best.lead_over(each).p_value(pairs_among(len(self.recipes))) for each in others]


def suite_of(studies: Sequence[Study]) -> Suite | None:
    """The first study with those on other tasks that have its configurations, if there are any."""
    members: list[Study] = []
    for study in studies:
        is_another_task = study.task not in {each.task for each in members}
        joined = [*members, study]
        if is_another_task and len(study.ranked) > 1 and _have_two_in_common(joined):
            members = joined
    if len(members) < 2:
        return None
    shared = shared_configurations(members)
    by_env = zip(*shared.values(), strict=True)
    scales = [Scale.of(own, study.mode) for own, study in zip(by_env, members, strict=True)]
    return Suite(members, ranked_recipes(shared, scales))


def _have_two_in_common(studies: Sequence[Study]) -> bool:
    names = list(dict.fromkeys(name for study in studies for name in study.varied))
    keys = [{_key(each, names) for each in study.ranked} for study in studies]
    return len(set.intersection(*keys)) > 1
