"""What a live sweep says as it ends."""

from collections.abc import Iterator

from rl_tracking.delivery import Holding
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending
from rl_tracking.playoff._verdict import Verdict
from rl_tracking.scores import Evidence, Tag, sample_text
from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.text import number_text

_MOST_TIES_NAMED = 4


def closing_lines(ending: Ending, holding: Holding | None, plan: Plan) -> Iterator[str]:
    """Which version is staged, how good it is, and how to load it."""
    options = plan.options
    if holding:
        yield _about_the_holder(holding, ending.top.key, options.stage)
    elif ending.verdict is None and not ending.top.has_a_best:
        return  # A warning has said why nothing is registered.
    elif ending.verdict is None and ending.top.best_score is not None:
        score = ending.top.best  # A restore remembers its value alone.
        sample = f", from {sample_text(score.episodes, score.actions)}" if score else ""
        yield f"The best training score is {ending.top.best_score:g}{sample}. It is not sent yet."
    if ending.verdict:
        yield from _about_the_playoff(ending.verdict, ending, holding)
    if model := holding.model if holding else ending.model:
        when = "Load it" if holding else "Once it is sent, load the best"
        yield f"{when}: {_loading_line(model, holding, plan.acts or bool(ending.verdict), options)}"


def _about_the_holder(holding: Holding, ranking: str, stage: str | None) -> str:
    tags, evidence = holding.tags, Evidence.from_tags(holding.tags)
    origin = "not of this sweep"
    if tags.get(Tag.RANKING) == ranking:
        origin = f"trial {tags.get('trial_id')} at iteration {tags.get('training_iteration')}"
    line = f"{stage or 'The best'} of {holding.model!r} is version {holding.number} ({origin})."
    if evidence.measurements:
        line += f" It scores {evidence.measurements[0]}."
    if score := evidence.trained:
        line += f" Its training score was {score.value:g}, from "
        line += f"{sample_text(score.episodes, score.actions)}."
    elif not evidence.measurements:
        line += " It has no score, since no episode was played with its weights."
    return line


def _about_the_playoff(verdict: Verdict, ending: Ending, holding: Holding | None) -> Iterator[str]:
    winner, score = next(iter(verdict.scores.items()))
    held = Evidence.from_tags(holding.tags if holding else {}).placed.get(ending.contest)
    is_holder = held and held.contest and held.contest.place == 1
    who = "It" if is_holder else f"The checkpoint of {ending.labels[winner]}"
    cost = f"{verdict.episodes} episodes in {ending.seconds:.0f} s"
    line = (
        f"{who} won a playoff of {len(verdict.scores)} by {score.metric} on {score.env} ({cost})."
    )
    line += "" if is_holder else f" It scores {score}."
    if verdict.was_shortened:
        played, listed_in_all = len(verdict.scores), len(ending.labels)
        some = f", and {played} of {listed_in_all} candidates played" * (played < listed_in_all)
        line += f" The playoff was shortened to fit the time{some}."
        line += " confirm={'timeout': SECONDS} allows more."
    if not verdict.is_paired:
        line += " The env refuses our seeds or has luck of its own, so the episodes were unpaired."
    if not verdict.is_fresh:
        line += " No time was left to measure it on unused seeds, so that may be too high."
    yield line
    if ending.command:
        yield f"To play it in full, run: {ending.command}"
    # Some left after a few episodes, so each says how many it played.
    others = {
        index: f"{ending.labels[index]} ({number_text(its.mean)} over {its.episodes:g} episodes)"
        for index, its in verdict.scores.items()
        if index != winner
    }
    if others and next(iter(others)) not in verdict.tied:
        yield f"The runner-up was {next(iter(others.values()))}."
    if ties := [others[index] for index in verdict.tied]:
        more = len(ties) - _MOST_TIES_NAMED
        listed = "; ".join(ties[:_MOST_TIES_NAMED]) + (f"; and {more} more" if more > 0 else "")
        yield f"These could not be told from it: {listed}."
    if verdict.better_sampled:
        yield (
            f"It plays clearly better when it samples: {verdict.better_sampled}. For that, call "
            "policy.predict(..., deterministic=False)."
        )


def _loading_line(model: str, holding: Holding | None, acts: bool, options: TrackingOptions) -> str:
    store = "".join(f", {name}={uri!r}" for name, uri in options.plain_uris.items())
    if acts:
        stage = f", stage={options.stage!r}" if options.stage else ""
        return f"policy = rl_tracking.load_best_model({model!r}{stage}{store})"
    which = options.stage or (holding.number if holding else "NUMBER")
    return f"checkpoint = rl_tracking.load_checkpoint({f'models:/{model}/{which}'!r}{store})"
