"""`python -m rl_tracking`: the command line."""

from rl_tracking.cli import main

main(prog_name="rl-tracking")
