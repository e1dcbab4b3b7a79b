"""Which model takes an env's versions, where sweeps on several envs share an experiment.

The env that came first has the model that is named after the experiment, and each other has one of
its own. Only the registry knows which came first, so the sender decides.
"""

from collections.abc import Mapping
from contextlib import suppress

from rl_tracking.delivery.journal._journal import Sweep, ranking_key
from rl_tracking.delivery.sender._connection import Connection
from rl_tracking.errors import NotFoundError
from rl_tracking.registry import Version, holder_of, newest_with_tag, search_versions
from rl_tracking.scores import Objective, Tag
from rl_tracking.store import Client, claim_model


def choose_model(
    store: Connection,
    sweep: Sweep,
    other_env: str | None,
    tags: Mapping[str, str],
    *,
    claims: bool = False,
) -> str:
    """The model for a version with these `tags`. If it `claims`, a free name becomes its env's."""
    client, names = store.client, sweep.models_for(store.experiment_title, other_env)
    if len(names) == 1 or any(map(client.why_no_model, names)):
        return names[0]

    def has_versions(name: str, env: str | None) -> bool:
        ranking = ranking_key(sweep.key or "", env)
        return bool(search_versions(client, name, (Tag.RANKING, ranking)))

    for name in names:  # A sweep stays where it began, whatever has happened since.
        if has_versions(name, other_env):
            return name
    shared, own = reversed(names) if other_env else names
    residents = _residents(client, shared, sweep.stage)
    envs = {each.tags[Tag.ENV] for each in residents}
    if other_env:  # An earlier sweep had its envs in another order.
        return shared if envs == {other_env} and not has_versions(shared, None) else own
    env = tags.get(Tag.ENV) or sweep.env or ""
    if not residents:
        return shared if not claims or claim_model(client, shared, env) else own
    if env in envs:
        return shared
    # Scores on one task compare, whichever env trained them. One sweep's envs stay apart, though.
    task = Objective.from_tags(tags).task
    is_same_task = task and any(each.evidence.objective.task == task for each in residents)
    return shared if is_same_task and not any(has_versions(shared, e) for e in envs) else own


def _residents(client: Client, name: str, stage: str | None) -> list[Version]:
    """The versions that say which env a model is for. If it has several, its stage decides."""
    newest = newest_with_tag(client, name, Tag.ENV)
    holder = None
    if newest and stage:
        with suppress(NotFoundError):
            holder = holder_of(client, name, stage)
    return [holder] if holder and Tag.ENV in holder.tags else newest
