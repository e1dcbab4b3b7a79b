"""Offering a sweep's best its stage, and telling the user how that was decided."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_tracking.delivery._faults import Fault, classify
from rl_tracking.delivery.journal._commands import shell_command
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._playoffs import no_playoff_cause
from rl_tracking.errors import RLTrackingError
from rl_tracking.registry import (
    Offer,
    Version,
    alias_for,
    find_version,
    holder_of,
    moves_of,
    offer_stage,
    offer_tag,
)
from rl_tracking.scores import Tag


@dataclass(frozen=True)
class StageOffers:
    """The offers that one of a sweep's rankings makes for one stage."""

    delivery: Delivery
    stage: str
    ranking: str

    def offer(self, best: Version) -> None:
        """Offer the best so far."""
        if best.evidence.own_playoff:
            self.settle(best)
            return
        awaits_playoff = best.evidence.is_provisional
        offer = self._make(best, awaits_playoff=awaits_playoff)
        if not (awaits_playoff and offer.judged_by_training):  # The playoff may yet change that.
            self._say_why_it_stays(offer, best)

    def settle(self, best: Version, sweeps_best: float | None = None) -> None:
        """Offer the best, now that the playoff is over or will not come."""
        offer = self._make(best, sweeps_best=sweeps_best)
        if holder := offer.judged_by_training:
            flags = "--episodes", "100", "--publish", "--promote", self.stage
            self.delivery.notices.warn(
                f"Version {holder.number} of {holder.name!r} held {self.stage}, and met this "
                f"sweep's checkpoints in no playoff, so training scores decide ({offer.scores}): "
                f"the stage is with version {(holder if offer.why_it_stays else best).number}. To "
                f"have them play, run: {shell_command('evaluate', holder.uri, best.uri, *flags)}",
                no_playoff_cause(self.ranking),
            )
        else:
            self._say_why_it_stays(offer, best)

    def final_holder(self, name: str, find_best: Callable[[], Version | None]) -> Version | None:
        """The holder, once a best that waited in vain for its playoff has had its turn."""
        client = self.delivery.store.client
        holder = holder_of(client, name, self.stage)
        if holder and holder.evidence.measurements and not self.delivery.is_training.is_set():
            best, offered = find_best(), offer_tag(alias_for(self.stage))
            if best and best.evidence.is_provisional and offered not in best.tags:
                self.settle(best)
                return holder_of(client, name, self.stage)
        return holder

    def displaced_unmet(self, holder: Version) -> str | None:
        """Words for the confirmed version that lost the stage to this sweep's training scores."""
        moves = moves_of([holder], alias_for(self.stage))
        if holder.tags.get(Tag.RANKING) != self.ranking or not (moves and moves[-1].previous):
            return None
        former = find_version(self.delivery.store.client, holder.name, moves[-1].previous)
        if not (former and former.evidence.measurements) or former.evidence.playoff_of(
            self.ranking
        ):
            return None
        return f"version {former.number}, which scores {former.evidence.measurements[0]}"

    def _make(self, best: Version, **terms: Any) -> Offer:
        try:
            return offer_stage(self.delivery.store.client, self.stage, best, **terms)
        except Exception as error:
            if classify(error) is Fault.BLOCKED:
                raise
            raise RLTrackingError(
                f"it is registered as {best.uri}, but {self.stage} could not be moved to it: "
                f"{error}"
            ) from error

    def _say_why_it_stays(self, offer: Offer, best: Version) -> None:
        if offer.why_it_stays:
            self.delivery.notices.warn(offer.why_it_stays, f"stage stays {best.name}")
