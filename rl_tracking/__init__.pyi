from .callback import MLflowRLCallback as MLflowRLCallback
from .errors import ArgumentError as ArgumentError
from .errors import CheckpointError as CheckpointError
from .errors import FormatError as FormatError
from .errors import NotFoundError as NotFoundError
from .errors import RLTrackingError as RLTrackingError
from .evaluation import Leaderboard as Leaderboard
from .evaluation import Ratings as Ratings
from .evaluation import evaluate_checkpoints as evaluate_checkpoints
from .evaluation import promote as promote
from .evaluation import rate_checkpoints as rate_checkpoints
from .evaluation import select_best as select_best
from .flavor import save_model as save_model
from .loop import start_run as start_run
from .policy import Policy as Policy
from .registry import list_models as list_models
from .registry import load_best_model as load_best_model
from .registry import load_checkpoint as load_checkpoint
from .registry import load_model as load_model
from .registry import log_model as log_model
from .registry import rollback as rollback
from .registry import stage_history as stage_history
from .report import learning_curves as learning_curves
from .rllib import RLlibMetricsCallback as RLlibMetricsCallback
from .rllib import instrument as instrument
from .rllib import shape_rewards as shape_rewards

__version__: str
