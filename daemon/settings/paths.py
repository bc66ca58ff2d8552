"""Locations of state and secrets. Has few imports, so that `midwatch status` starts quickly."""

import os
from pathlib import Path

from midwatch.engine.errors import InputError

_SYSTEM_STATE_DIRECTORY = Path("/var/lib/midwatch")


def get_default_state_dir() -> Path:
    """Return systemd's STATE_DIRECTORY, else the system directory if writable, else the user's."""
    if systemd_directories := os.environ.get("STATE_DIRECTORY"):
        return Path(systemd_directories.split(":")[0])
    if os.geteuid() == 0 or os.access(_SYSTEM_STATE_DIRECTORY, os.W_OK):
        return _SYSTEM_STATE_DIRECTORY
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "midwatch"


def read_secret(file: Path | None, credential: str | None = None) -> str | None:
    """Read a password or token from `file`, or from the systemd credential `credential`."""
    if credential:
        if not (directory := os.environ.get("CREDENTIALS_DIRECTORY")):
            raise InputError(
                f"the credential {credential!r} requires systemd's LoadCredential=; "
                "without systemd, set CREDENTIALS_DIRECTORY to the directory that contains it"
            )
        file = Path(directory, credential)
    if file is None:
        return None
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise InputError(f"cannot read the secret in {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the secret in {file} is not UTF-8 text") from None
