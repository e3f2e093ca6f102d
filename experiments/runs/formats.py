"""The formats of config.json, summary.json and sweep.json."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore._base.files import read_json, write_json
from rlcore._persist.migrations import documents

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Defaults = dict[str, int | float]  # Never text, which could name code.
_ByPlayer = float | dict[str, float | None] | None
_KINDS = {"int": "a whole number", "float": "a number", "model": "an object", "dict": "an object"}


class _StoredConfig(BaseModel):
    recipe: str
    settings: dict[str, Any]
    seed: int = Field(ge=0)
    threads: int = Field(ge=1, le=limits.WORKERS)
    test_episodes: int = Field(ge=0)
    checkpoint_every: int = Field(ge=0)
    first_budget: int | float | None = None
    track: Literal["wandb", "mlflow"] | None
    track_in: str | None
    defaults: _Defaults = {}
    hides_sets: bool = False
    modules_in: str | None = None
    prune_below: list[tuple[_Count, float]] = []
    signature: str | None = None


class _StoredScore(BaseModel):
    score: float | None
    mean: _ByPlayer = None
    std: _ByPlayer = None
    episodes: _Count = 0
    step: _Count | None = None


class _StoredEstimate(BaseModel):
    value: float
    low: float
    high: float
    behaviour_value: float
    trusted: bool
    reasons: list[str]


class _StoredSummary(BaseModel):
    status: Literal["finished", "interrupted", "failed", "unfinished"]
    steps: _Count | None = None
    episodes: _Count | None = None
    seconds: float | None = None
    final: _StoredScore | None = None
    best: _StoredScore | None = None
    error: str | None = None
    estimate: _StoredEstimate | None = None
    stopped_by: list[str] = []
    pruned: bool = False


class _StoredSweep(BaseModel):
    trials: list[str] = Field(max_length=limits.TRIALS)
    defaults: _Defaults = {}
    hides_sets: bool = False


_MODELS = {"config": _StoredConfig, "summary": _StoredSummary, "sweep": _StoredSweep}


def write_stamped(path: Path, content: dict[str, Any]) -> None:
    """Write JSON that says which of our formats it is, and which version."""
    content = {key: value for key, value in content.items() if key != "hides_sets" or value}
    write_json(path, documents.stamp(f"rlcore.{path.stem}") | content)


def read_stamped(path: Path) -> dict[str, Any]:
    """Read, upgrade and check what `write_stamped` wrote. Missing optional keys get defaults."""
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != f"rlcore.{path.stem}":
        raise UsageError(f'{path} is not rlcore\'s: it lacks "format": "rlcore.{path.stem}".')
    content = documents.upgraded(path, content)
    checked = _checked(path, _MODELS[path.stem], content)
    return content | {key: v for key, v in checked.items() if key != "estimate" or v is not None}


def read_or_nothing(path: Path) -> dict[str, Any]:
    """Return nothing for a missing or damaged file. If it matters, its own reader says why."""
    try:
        return read_stamped(path)
    except (UsageError, OSError):
        return {}


def is_stamped(path: Path) -> bool:
    """Say whether a file, even a damaged one, is ours. Other programs write a config.json too."""
    return f"rlcore.{path.stem}".encode() in start_of(path)


def start_of(path: Path) -> bytes:
    """Read a file's start without the zero bytes of UTF-16, or nothing if it can't be read."""
    try:
        with path.open("rb") as file:
            return file.read(1 << 20).replace(b"\0", b"")
    except OSError:
        return b""


def _checked(path: Path, model: Any, content: dict[str, Any]) -> Any:
    try:
        return model.model_validate(content).model_dump()
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(str(part) for part in error["loc"][:2] if part not in ("int", "float"))
    if error["type"] == "missing":
        raise UsageError(f'{path}: "{key}" is missing.')
    wanted = _KINDS.get(error["type"].partition("_")[0])
    fault = f"be {wanted}" if wanted else error["msg"].partition("should ")[2]
    found = f"{error['input']!r:.60}"
    raise UsageError(f'{path}: "{key}" must {fault or "be text"}, but it is {found}.')
