from ._encoding import Encoded as Encoded
from ._in_trial import ALARM as ALARM
from ._in_trial import log_artifact as log_artifact
from ._inbox import Inbox as Inbox
from ._items import items_in_result as items_in_result
from ._load import LOAD_METRICS as LOAD_METRICS
from ._trial_files import TrialProcess as TrialProcess
from ._trial_files import read_trial_files as read_trial_files
