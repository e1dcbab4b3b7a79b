"""The closing lines name a trial as MLflow does."""

from types import SimpleNamespace

from rl_tracking.playoff._outcome import Ending, run_names
from rl_tracking.tracking._state import SweepState, TrialState
from rl_tracking.tracking._trial import CheckpointRef


def test_a_trial_goes_by_its_runs_name_unless_another_has_the_same():
    titles = {"a": "lr=0.05 #0", "b": "twin", "c": "twin", "d": ""}
    state = SweepState(trials={id_: TrialState(id_, id_, title=t) for id_, t in titles.items()})
    ending = Ending(SimpleNamespace(), "toy", run_names(state))
    labels = [CheckpointRef("run", 1, 3, {"trial_id": id_}).label for id_ in titles]
    assert list(map(ending.by_run_name, labels)) == [
        "lr=0.05 #0 at iteration 3 after 1 PBT copies",
        *labels[1:],
    ]
