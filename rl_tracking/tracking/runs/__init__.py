"""A trial's run: its name, params, metrics and files."""
