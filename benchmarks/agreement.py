"""How often the playoff's check against RLlib stops a sound playoff, and one on the wrong env.

A playoff replays two checkpoints, drawn here from a recorded sweep. RLlib's episodes and ours are
resampled from their returns. On the wrong env, ours are off by two standard deviations.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.returns import SWEEPS, random_cartpole, share_stopped

PLAYOFFS, WRONG_ONES = 20_000, 2000

print(f"Playoffs stopped, of {PLAYOFFS} sound and {WRONG_ONES} wrong, by RLlib's episodes")
print(f"{'':16}{'sound: 1':>10}{'3':>8}{'10':>8}{'100':>8}{'1, one replay':>15}", end="")
print(f"{'wrong: 10':>12}{'one replay':>12}{'3':>12}")
sweeps = {path.stem: np.loadtxt(path, delimiter=",", skiprows=1)[:, 2:] for path in SWEEPS}
for name, returns in (sweeps | {"cartpole_random": random_cartpole()}).items():
    first, *sound = (share_stopped(returns, PLAYOFFS, episodes=n) for n in (1, 3, 10, 100))
    alone = share_stopped(returns, PLAYOFFS, episodes=1, references=1)
    wrong = [
        share_stopped(returns, WRONG_ONES, episodes=episodes, off_by=2, references=references)
        for episodes, references in ((10, 2), (10, 1), (3, 2))
    ]
    cells = [f"{first:10.2%}", *(f"{x:8.2%}" for x in sound), f"{alone:15.2%}"]
    cells += [f"{x:12.1%}" for x in wrong]
    print(f"{name:16}{''.join(cells)}")
