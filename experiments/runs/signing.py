"""The code that a run's config.json names, and the bytes that its signature covers."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlcore._persist import trust
from rlcore.experiments.recipes import RECIPES, keywords, sources


def named_code(recipe: str, settings: Mapping[str, Any]) -> list[str]:
    """List the files and modules that building this run would import, apart from rlcore's own."""
    is_ours = recipe in RECIPES or sources.names_config(recipe)  # An offline trial is not rebuilt.
    named = [] if is_ours else [recipe]
    for name, value in settings.items():
        match name.replace("-", "_").partition(".")[0]:
            case "wrapper" if value:
                named += map(str, value if isinstance(value, list) else [value])
            case "env" | "game" if ":" in str(value) or ".py" in str(value):
                named.append(str(value))
            case "env_kwargs":
                named += trust.imports_in(keywords.read(value))
    return [reference for reference in named if not trust.is_builtin_class(reference)]


def signed_content(recipe: str, settings: Mapping[str, Any]) -> bytes:
    """Return what the signature covers.

    That is all the settings, since a user's recipe may import whatever any of them names. It also
    has each file's whole path, since a relative name finds another file from another folder.
    """
    files = [
        sources.relocated(reference, lambda file: Path(os.path.abspath(file)))
        for reference in named_code(recipe, settings)
    ]
    as_stored = json.loads(json.dumps(["run", recipe, files, settings], default=str))
    return json.dumps(as_stored, sort_keys=True).encode()


def signature_of(recipe: str, settings: Mapping[str, Any]) -> str | None:
    """Sign a run. One that names no code needs no signature."""
    return trust.sign(signed_content(recipe, settings)) if named_code(recipe, settings) else None
