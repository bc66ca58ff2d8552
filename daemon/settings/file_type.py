"""The type of a setting that names a file."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve a relative `path` against the settings file's directory."""
    if "\0" in str(path):
        raise ValueError("contains a null character")
    directory: Path = info.context or Path()
    return directory / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user.


File = Annotated[Path, AfterValidator(_resolve_path)]
