"""Fail if one package of rl_tracking imports a private module of another.

A package is entered through its `__init__`, or through a module without a leading underscore.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1] / "rl_tracking"
PRIVATE_IMPORT = re.compile(r"(?:from|import) rl_tracking\.(\w+)[\w.]*(?:\.| import )_[a-z]\w*")

problems = [
    f"{file}: {found[0]}"
    for file in sorted(ROOT.rglob("*.py"))
    for found in PRIVATE_IMPORT.finditer(file.read_text("utf-8"))
    if found[1] != file.relative_to(ROOT).parts[0]
]
sys.exit("\n".join(problems) or None)
