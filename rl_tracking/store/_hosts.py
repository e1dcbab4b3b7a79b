"""What one store may have and another may lack, and the rules of the hosts that a URI gives away.

Any other store is taken for a plain MLflow, until it refuses something. The driver reads this, so
it needs no MLflow.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib.util import find_spec

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.text import digest, shortened


class Feature(Enum):
    """Something that a caller asks `supports` about."""

    # Of runs and experiments
    METRIC_ORDER = auto()  # A search of runs can be ordered by a metric.
    METRIC_HISTORY = auto()
    TAG_UPDATES = auto()  # A run's tag takes a second value.
    OWN_UI = auto()  # MLflow's own pages, which our views, links and pictures are made for
    # Of files
    FOLDERS = auto()
    DELETION = auto()
    LOGGED_MODELS = auto()
    RUN_OUTPUTS = auto()  # A run lists its logged models.
    # Of the registry
    REGISTRY = auto()  # Versions can be searched, and have tags.
    ALIASES = auto()
    STAGES = auto()
    TAG_FILTERS = auto()  # Versions can be searched by a tag,
    SOURCE_FILTERS = auto()  # by their source or run,
    LIKE_FILTERS = auto()  # and by a part of their source.
    FILES_IN_PLACE = auto()  # A version points to its files. Without this, the host copies them.


FILTERS = frozenset({Feature.TAG_FILTERS, Feature.SOURCE_FILTERS, Feature.LIKE_FILTERS})


class CannotRegisterError(ArgumentError):
    """A model has no place in this registry. With `sync_flags`, `rl-tracking sync` finds one."""

    def __init__(self, message: str, *sync_flags: str) -> None:
        super().__init__(message)
        self.sync_flags = sync_flags


def no_registry(host: str) -> CannotRegisterError:
    return CannotRegisterError(
        f"{host} has no model registry that can be searched, so it gets metrics but no versions. "
        "With keep_top_k=0 (--keep-top-k 0), no checkpoint is kept for one.",
        *("--tracking-uri", "sqlite:///mlflow.db"),
    )


def _plain_word(text: str) -> str:
    """Letters, digits, "_" and "-". Texts that lose more than their separators get a hash."""
    word = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("_-")
    is_whole = word and re.fullmatch(r"[\w /:.-]+", text, re.ASCII)
    return shortened(word if is_whole else f"{word or 'x'}-{digest(text)}", 200)


@dataclass(frozen=True)
class Registry:
    """The rules of a host's model registry."""

    name: str = "MLflow"
    lacks: frozenset[Feature] = frozenset()
    name_pattern: str = ".+"
    name_rule: str = "is one line of text"
    name_example: str = "{}"
    other_registry: str = ""  # Advice for those who meant another
    ignores_case: bool = False
    longest_tag: int | None = None  # Of a version's tag; None if ours fit

    def problem_with(self, model: str) -> CannotRegisterError | None:
        if Feature.REGISTRY in self.lacks:
            return no_registry(self.name)
        if re.fullmatch(self.name_pattern, model):
            return None
        example = self.name_example.format(_plain_word(model.rpartition(".")[2]))
        return CannotRegisterError(
            f"{model!r} cannot name a model in {self.name}, where a name {self.name_rule}. Pass "
            f"model_name={example!r} (--model-name).{self.other_registry}",
            *("--model-name", example),
        )


@dataclass(frozen=True)
class Host:
    """The rules of a host's tracking server, with those of the registry that goes with it."""

    name: str = "MLflow"
    lacks: frozenset[Feature] = frozenset()
    registry: Registry = Registry()
    plugin: tuple[str, str] | None = None  # Its packages and their modules, with spaces
    reads_global_uri: bool = False  # Its client code asks `mlflow.get_tracking_uri()`.
    has_experiment_paths: bool = False
    has_plain_experiment_names: bool = False
    experiments_per_search: int = 100
    longest_tag: int = 8000
    longest_param: int = 6000

    @property
    def is_plain(self) -> bool:
        return self == Host()

    def has(self, feature: Feature) -> bool:
        return feature not in self.lacks and feature not in self.registry.lacks

    def missing_plugin(self) -> str | None:
        """The fix, if the host's plugin for MLflow is not installed."""
        if self.plugin is None:
            return None
        package, modules = self.plugin
        if all(find_spec(each.partition(".")[0]) and find_spec(each) for each in modules.split()):
            return None
        return f"{self.name} needs its plugin for MLflow. Run: pip install {package}"

    def experiment_name(self, name: str) -> str:
        """A name as the host takes it. If it is to be a path, it may still lack its folder."""
        if self.has_experiment_paths:
            return name if name.startswith("/") else name.replace("/", "-")
        return _plain_word(name) if self.has_plain_experiment_names else name

    def without_folder(self, experiment: str) -> str:
        is_path = self.has_experiment_paths and experiment.startswith("/")
        return experiment.rstrip("/").rpartition("/")[2] if is_path else experiment


_UNITY_CATALOG = Registry(
    "Unity Catalog",
    FILTERS | {Feature.STAGES, Feature.FILES_IN_PLACE},
    name_pattern=r"[^. ]+\.[^. ]+\.[^. ]+",
    name_rule="has a catalog and a schema, and no spaces",
    name_example="CATALOG.SCHEMA.{}",
    other_registry=" For the workspace registry, give the tracking URI as registry_uri too.",
    ignores_case=True,
    longest_tag=256,  # Less than the 1,000 that was documented first
)
_WORKSPACE_REGISTRY = Registry(
    "Databricks' workspace registry", FILTERS | {Feature.ALIASES, Feature.FILES_IN_PLACE}
)
_HOSTS = {
    r"databricks(?:-uc)?(?:://.*)?": Host(
        "Databricks",
        frozenset({Feature.OWN_UI, Feature.DELETION}),
        _UNITY_CATALOG,
        reads_global_uri=True,
        has_experiment_paths=True,
        longest_tag=5000,
    ),
    r"azureml://.*": Host(
        "Azure ML",
        frozenset({Feature.OWN_UI, Feature.DELETION, Feature.LOGGED_MODELS, Feature.METRIC_ORDER}),
        Registry(
            "Azure ML",
            FILTERS | {Feature.ALIASES},
            name_pattern=r"[A-Za-z0-9][A-Za-z0-9_.-]*",
            name_rule="has only letters, digits, '.', '_' and '-'",
            longest_tag=1000,
        ),
        plugin=("azureml-mlflow", "azureml.mlflow"),
        reads_global_uri=True,
        has_plain_experiment_names=True,
        longest_tag=1000,
        longest_param=500,
    ),
    r"arn:[^:]*:sagemaker:.*": Host(
        "SageMaker",
        # The plugin imports the second without requiring it, and MLflow 3.19 does not bring it.
        plugin=("sagemaker-mlflow importlib-metadata", "sagemaker_mlflow importlib_metadata"),
        reads_global_uri=True,
    ),
    r"https?://.*/api/v4/projects/[^/]+/ml/mlflow/?": Host(
        "GitLab",
        frozenset(
            {Feature.OWN_UI, Feature.DELETION, Feature.LOGGED_MODELS, Feature.FOLDERS}
            | {Feature.METRIC_ORDER, Feature.METRIC_HISTORY, Feature.TAG_UPDATES}
        ),
        Registry("GitLab", frozenset({Feature.REGISTRY})),
        experiments_per_search=1,
        longest_tag=5000,
        longest_param=250,
    ),
}


def _named_by(uri: str | None) -> Host:
    return next((h for pattern, h in _HOSTS.items() if re.fullmatch(pattern, uri or "")), Host())


def host_for(tracking_uri: str | None, registry_uri: str | None = None) -> Host:
    host = _named_by(tracking_uri)
    if not registry_uri:
        return host
    other = _named_by(registry_uri)
    is_workspace = re.fullmatch(r"databricks(?:://.*)?", registry_uri)
    return replace(
        host,
        registry=_WORKSPACE_REGISTRY if is_workspace else other.registry,
        plugin=host.plugin or other.plugin,
        reads_global_uri=host.reads_global_uri or other.reads_global_uri,
    )
