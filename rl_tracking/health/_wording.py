"""Numbers and names as findings show them."""

from rl_tracking.utils.text import number_text


def amount(value: float) -> str:
    return number_text(float(f"{value:.3g}") if abs(value) < 1000 else value, ",")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def of_module(module: str) -> str:
    return "" if module in ("", "default_policy") else f" of module {module[:60]!r}"
