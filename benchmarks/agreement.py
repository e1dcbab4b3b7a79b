"""How often the playoff's check against RLlib stops a sound playoff, and one on the wrong env.

A playoff replays two checkpoints, drawn here from a recorded sweep. RLlib's episodes and ours are
resampled from their returns. On the wrong env, ours are off by two standard deviations.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.returns import SWEEPS, share_stopped

PLAYOFFS = 5000

print(f"Playoffs stopped, of {PLAYOFFS}, by the episodes that RLlib played")
print(f"{'':16}{'sound: 1':>10}{'3':>8}{'10':>8}{'100':>8}{'wrong: 10':>12}{'one replay':>12}")
for path in SWEEPS:
    returns = np.loadtxt(path, delimiter=",", skiprows=1)[:, 2:]
    first, *sound = (share_stopped(returns, PLAYOFFS, episodes=n) for n in (1, 3, 10, 100))
    wrong = (share_stopped(returns, PLAYOFFS, off_by=2, references=n) for n in (2, 1))
    cells = [f"{first:10.1%}", *(f"{x:8.1%}" for x in sound), *(f"{x:12.1%}" for x in wrong)]
    print(f"{path.stem:16}{''.join(cells)}")
