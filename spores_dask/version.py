"""What tells one build of this package from another."""

import hashlib
from pathlib import Path

VERSION = "0.3.0"
PACKAGE = Path(__file__).parent


def source_files() -> list[Path]:
    """The package's code, without the hidden copies that editors keep."""
    paths = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".egg"))
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(PACKAGE).parts))


def _digest() -> str:
    digest = hashlib.sha256()
    for name, path in sorted((path.relative_to(PACKAGE).as_posix(), path) for path in source_files()):
        source = path.read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(source)} ".encode() + source)
    return digest.hexdigest()[:16]


# The digest is taken on import, since the files may be replaced while this process runs.
BUILD = f"{VERSION}+{_digest()}"
