"""The views that an experiment of ours starts with, in the menu Views of MLflow's runs page."""

import json
from typing import Any

from rl_tracking.results import GRID_SCORE

POOLED_VIEW = "rl_tracking_configurations"
VIEW_TAG = "mlflow.sharedViewState."
# Sorted by anything but their time, trials are not folded away under their sweep.
UNFOLDED = {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": True}


def _view(name: str, kind_tag: str, **settings: Any) -> str:
    section = {"uuid": "curves", "name": GRID_SCORE.partition("/")[0], "display": True}
    chart = {"uuid": "score", "type": "LINE", "metricKey": GRID_SCORE, "metricSectionId": "curves"}
    state = {
        "searchFilter": f"tags.{kind_tag} = 'trial'",
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [section | {"columns": 1, "cardHeight": 500}],
        "compareRunCharts": [
            chart | {"scaleType": "linear", "xAxisKey": "step", "lineSmoothness": 0}
        ],
        **UNFOLDED,
        **settings,
    }
    return json.dumps({"name": name, "createdAt": 0, "state": json.dumps(state)})


def view_tags(kind_tag: str) -> dict[str, str]:
    """The tags for a new experiment. A UI without views ignores them."""
    by_configuration = [{"mode": "tag", "groupByData": "configuration"}]
    pooled = {"aggregateFunction": "average", "groupByKeys": by_configuration}
    return {
        f"{VIEW_TAG}rl_tracking_trials": _view("Trials", kind_tag),
        f"{VIEW_TAG}{POOLED_VIEW}": _view("Seeds pooled", kind_tag, groupBy=pooled),
    }
