from rl_tracking.cli import main

main(prog_name="rl-tracking")
