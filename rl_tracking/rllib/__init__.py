"""Internal: code that runs inside trials. It never imports MLflow."""
