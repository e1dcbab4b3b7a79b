"""A model's code beside the code of the same names that can be imported here."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from rl_tracking.packing._code import CODE_FOLDER, PACKED_FOLDER, Code
from rl_tracking.packing._places import MODEL_CODE_PREFIX, file_of, imported_file, places_of
from rl_tracking.packing._sources import Reach
from rl_tracking.utils.files import Files
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import listed

_notices = Notices()


def _local_file(module: str) -> Path | None:
    located = file_of(module, places_of(module.partition(".")[0], without_models=True))
    return located[1] if located else None


def is_local(code: Code) -> bool:
    """Whether this program has modules of its own for all that the code is needed for."""
    return not code.inside(CODE_FOLDER) and all(map(_local_file, code.needed))


def sources_in_use(code: Code) -> Files:
    """The files that this program would take from the model, having no module in their place."""
    packed = code.sources(PACKED_FOLDER)
    needed = {name: packed[name] for name in code.needed if name in packed}
    return code.inside(CODE_FOLDER) | {
        name: needed[name] for name in needed if not _local_file(name)
    }


def with_local_edits(code: Code) -> Code:
    """The code as this program would import it, for workers that cannot see its files."""
    reach = Reach(cache(partial(places_of, without_models=True)))
    reach.follow(code.needed)
    edits = {f"{PACKED_FOLDER}/{path}": file.read_bytes() for path, file in reach.sources.items()}
    return Code(code.files | edits)


def warn_of_differences(code: Code, imported: Mapping[str, object] | None = None) -> None:
    """Warn once if a module that wins over the model's differs from it.

    Over `code_paths`, only the modules win that are among the `imported`.
    """
    packed = code.sources(PACKED_FOLDER)
    pairs = [(_local_file(name), packed[name]) for name in code.needed if name in packed]
    for name, content in code.sources(CODE_FOLDER).items():
        file = imported_file((imported or {}).get(name))
        if file and MODEL_CODE_PREFIX not in file:
            pairs.append((Path(file), content))
    changed = [str(file) for file, content in pairs if file and _differs(file, content)]
    if changed:
        _notices.warn(
            f"The model was trained with other code than {listed(changed)}. Yours is used, since "
            "it can be imported. To use the model's, run where yours cannot.",
            f"{code.key} {changed}",
        )


def _differs(file: Path, content: bytes) -> bool:
    """Whether a file has other content, apart from secrets and the line ends that git changes."""
    if not file.is_file():
        return False
    ours, theirs = file.read_bytes().rstrip().splitlines(), content.rstrip().splitlines()
    pairs = zip(ours, theirs, strict=False)
    return len(ours) != len(theirs) or any(a != b and b"<withheld:" not in b for a, b in pairs)
