"""The tags of runs that one layer writes and another reads. They are stored, so they stay."""

KIND_TAG = "rl_tracking_kind"
PARENT_TAG = "mlflow.parentRunId"
DESCRIPTION_TAG = "mlflow.note.content"
