import json

import pytest

from rl_tracking import export_policy
from tests.support.acting_cases import recorded  # noqa: F401
from tests.support.acting_checkpoints import players  # noqa: F401
from tests.support.projects import project, projects  # noqa: F401

OPTIONS = {
    "multi-agent": {"module": {"rose": "warm"}},
    "multi-agent past": {"module": "warm"},
    "a long past": {"max_episode_steps": 9},
}
REGISTERED = ("every space",)


@pytest.fixture(scope="session")
def exported(recorded, built_once, new_store):  # noqa: F811
    """From a case's name to its export's file and description. Tracing takes seconds.

    The cases in `REGISTERED` are also the model "case", in a store beside the file.
    """

    def get(name):
        checkpoint = recorded(name)[0]

        def build(folder):
            options = OPTIONS.get(name, {})
            if name in REGISTERED:
                options = {"register": "case", "tracking_uri": new_store(folder)}
            export = export_policy(checkpoint, "new/folder/policy.onnx", env=True, **options)
            export.path.rename(folder / "policy.onnx")
            (folder / "description.json").write_text(json.dumps(export.description))

        folder = built_once(f"export {name}", build)
        return folder / "policy.onnx", json.loads((folder / "description.json").read_text())

    return get
