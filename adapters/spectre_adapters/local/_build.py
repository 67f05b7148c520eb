"""The program that downloads and converts one model: `SOURCE TARGET PARENT_PID`.

Progress goes to stderr, and a failure to stdout as JSON.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import filelock

from spectre import SpectreError
from spectre_adapters.local._convert import convert


def build(source: str, target: Path) -> None:
    """Make `target` appear whole or not at all, and remove the model's older versions."""
    try:
        if os.path.isabs(source):
            folder = Path(source)
        else:
            from spectre_adapters.local._hub import download

            folder = download(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        # The system releases this lock if its holder is killed.
        with filelock.FileLock(target.parent / "lock"):
            if not target.exists():
                print(f"Converting {source}, once", file=sys.stderr)
                _publish(folder, target)
    except OSError as error:
        raise SpectreError(
            "model_cache_unwritable",
            f"{source} cannot be stored ({error}): free some disk space, or point SPECTRE_CACHE "
            "and HF_HOME at folders that you can write",
        ) from None


def _publish(folder: Path, target: Path) -> None:
    partial = target.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        convert(folder, partial)
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for other in target.parent.iterdir():
        if other != target and other.is_dir():
            shutil.rmtree(other, ignore_errors=True)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(source: str, target: str, parent: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if os.name == "posix":
        threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            build(source, Path(target))
    except SpectreError as error:
        print(
            json.dumps({"code": error.code, "message": error.message, "retryable": error.retryable})
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
