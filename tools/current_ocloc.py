"""Fetch Intel's current GPU compiler from Debian's sid suite, without installing it.

    python tools/current_ocloc.py

prints the command that runs it. It is unpacked, with every library that it needs, into the user's
cache; delete that folder to get a newer one. The mirror is the one that this machine's apt uses.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from unavailable import Unavailable

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowp_sycl", "ocloc-sid")
#: ocloc loads the compiler proper at run time, and its package does not depend on it.
_PACKAGES = ("intel-ocloc", "?name(^libigc[0-9]+$)")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _run(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=600, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{words[0]} could not be run: {error}") from error
    if done.returncode:
        raise Unavailable(f"{words[0]} failed: {' '.join(done.stderr.split()[-40:])}")
    return done.stdout


def _mirror() -> str:
    found = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not found:
        raise Unavailable("apt knows no mirror of Debian; on Debian, run `apt-get update` first")
    return found[0]


def _fetch(root: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder in ("none", "lists/partial", "cache/archives/partial"):
            (scratch / folder).mkdir(parents=True)
        (scratch / "sid.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} sid main\n")
        # With no package counted as installed, apt fetches the C library too.
        (scratch / "status").touch()
        private = {
            "Dir::Etc::SourceList": scratch / "sid.list",
            "Dir::Etc::SourceParts": scratch / "none",
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::status": scratch / "status",
            "Dir::Cache": scratch / "cache",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in private.items())]
        _run(*apt, "--error-on=any", "update")
        _run(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in scratch.glob("cache/archives/*.deb"):
            _run("dpkg-deb", "-x", package, root)


def command() -> list[str]:
    """What to run in place of `ocloc`. It is fetched first if it is absent."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    root, done = FOLDER / "root", FOLDER / ".complete"
    with open(FOLDER / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"lowp_sycl: fetching intel-ocloc of Debian sid into {root}", file=sys.stderr)
            shutil.rmtree(root, ignore_errors=True)
            _fetch(root)
        libraries = root / "usr/lib/x86_64-linux-gnu"
        programs = [path for path in root.glob("usr/bin/ocloc*") if not path.is_symlink()]
        if not programs:
            raise Unavailable("sid's intel-ocloc holds no usr/bin/ocloc")
        done.touch()
    # sid's programs need sid's C library, and so its loader.
    loader = libraries / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(libraries), str(programs[0])]


if __name__ == "__main__":
    try:
        print(shlex.join(command()))
    except Unavailable as error:
        sys.exit(str(error))
