"""A user's functions, which the frozen checkpoint names. They keep this module and these names."""

import numpy as np


def steps(episode):
    return len(episode)


def stay_central(episode):
    return episode.get_rewards() - np.abs(episode.get_observations()[1:, 0])
