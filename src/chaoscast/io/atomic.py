"""Path validation and atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chaoscast.errors import ChaoscastError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike, byte_count: int = 0) -> Path:
    """Return the resolved path, or raise if ``byte_count`` bytes cannot be written to it."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        cause = "it is not a regular file"
    elif not target.parent.is_dir():
        cause = "its directory does not exist"
    elif not all(os.access(item, os.W_OK) for item in (target.parent, target) if item.exists()):
        cause = "permission denied"
    elif byte_count > (free_bytes := shutil.disk_usage(target.parent).free):
        cause = f"it needs {byte_count / 1e9:,.1f} GB, and {free_bytes / 1e9:,.1f} GB is free"
    else:
        return target
    raise ChaoscastError(f"cannot write {path}: {cause}")


@contextmanager
def replace_atomically(path: PathLike, byte_count: int = 0) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` if the block succeeds."""
    target = require_writable(path, byte_count)
    temporary_path = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except (OSError, RuntimeError) as error:  # netCDF4 reports a full disk as a RuntimeError
        cause = getattr(error, "strerror", None) or error
        raise ChaoscastError(f"cannot write {path}: {cause}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write ``text`` atomically as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def require_readable(path: PathLike, is_directory: bool = False) -> Path:
    """Return the absolute path of a local file. This rejects URLs, which netCDF4 would fetch."""
    source = Path(path).resolve()
    if not source.exists():
        cause = "there is no such file"
    elif not (source.is_dir() if is_directory else source.is_file()):
        cause = f"it is not a {'directory' if is_directory else 'regular file'}"
    elif not is_directory and source.stat().st_size == 0:
        cause = "the file is empty"
    else:
        return source
    raise ChaoscastError(f"cannot read {path}: {cause}")
