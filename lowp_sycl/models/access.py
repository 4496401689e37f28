"""The permissions of an output, which give no one access who has none to its inputs."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def _has_acl(path: Path) -> bool:
    try:
        return any("acl" in name for name in os.listxattr(path) if name.startswith("system."))
    except OSError:
        return False


def _admitted(path: Path, group: int | None) -> int:
    """Which of the classes "group" and "others" of a file of `group` may all read `path`, or
    enter it if it is a folder."""
    status = path.stat()
    needed = 0o011 if stat.S_ISDIR(status.st_mode) else 0o044
    granted = status.st_mode & needed
    if granted == needed:
        return _GROUP | _OTHERS
    # Under another group, or an access control list, the same bits stand for other people.
    if status.st_gid != group or _has_acl(path):
        return 0
    return _GROUP * bool(granted & _GROUP) | _OTHERS * bool(granted & _OTHERS)


def widest_mode(output: Path, sources: Iterable[Path]) -> int:
    """A mask for the mode of `output`, which is made from `sources`. To read a source, one must
    also pass each folder above it; those that are above the output too protect it themselves."""
    folder = output.parent.resolve()
    status = folder.stat()
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    barriers = set()
    for source in sources:
        home = source.parent.resolve()
        barriers |= {source, home, *home.parents, *source.resolve().parents}
    mode = 0o777
    for barrier in barriers - {folder, *folder.parents}:
        mode &= stat.S_IRWXU | _admitted(barrier, None if _has_acl(folder) else group)
    return mode


def restrict(output: Path, sources: Iterable[Path]) -> None:
    output.chmod(output.stat().st_mode & widest_mode(output, sources))
