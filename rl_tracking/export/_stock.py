"""Whether a checkpoint's env is safe to play unasked. This is decided without making it."""

from pathlib import Path

from rl_tracking.packing import Code


def has_stock_env(checkpoint: Path, code: Code) -> bool:
    """Whether only Gymnasium's or PettingZoo's code makes it. A factory may do anything."""
    from gymnasium.envs.registration import EnvSpec

    from rl_tracking.evaluation import STOCK_PACKAGES, EnvChooser, EnvRecipe

    try:
        choice = EnvChooser(None).choose(checkpoint, code)
        makers = [choice.maker]
        if isinstance(choice.maker, EnvSpec):
            makers = [
                each.entry_point for each in (choice.maker, *choice.maker.additional_wrappers)
            ]
        paths = [each if isinstance(each, str) else f"{each.__module__}." for each in makers]
        is_stock = all(path.startswith(STOCK_PACKAGES) for path in paths)
        return is_stock and EnvRecipe(choice, checkpoint, {}).is_plain
    except Exception:  # It has no env, or one that is not known here.
        return False
