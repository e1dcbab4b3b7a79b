"""Results that were recorded from real training."""

import json
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"


def real_results(name):
    lines = (DATA / "results" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
