"""Finds a model's converted form, and has it built if there is none.

A child process does the building. Unlike a thread, it can be stopped in the middle of a download,
and the memory that a conversion takes is all returned.
"""

import copy
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import attrs
import trio

from spectre import Dispatch, SpectreError
from spectre_adapters.local._files import CONFIG, CONVERTED_WEIGHTS, damaged

# Raise this when a conversion's output changes.
_FORMAT = 1
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MODEL_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin")
_SECONDS_TO_TIDY_UP = 0.5


@attrs.frozen
class Location:
    """`folder` holds the converted model once it exists. `version` changes with the source."""

    source: str
    folder: Path
    version: str


def locate(model: str, cache: Path) -> Location:
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        folder = Path(path).resolve()
        version = _digest(_FORMAT, _stamps(folder))
        if (folder / CONVERTED_WEIGHTS).exists():
            return Location(str(folder), folder, version)
        if not (folder / CONFIG).exists():
            raise damaged(folder / CONFIG, "every model's folder has one")
        source = str(folder)
    elif _HUB_NAME.fullmatch(model):
        source, version = model, _digest(_FORMAT)
    else:
        raise SpectreError(
            "model_not_found",
            f"there is no folder {model!r}: name a model's folder, or a model on the Hugging Face "
            "Hub as owner/name",
            dispatch=Dispatch.NOT_SENT,
        )
    label = re.sub(r"[^A-Za-z0-9.-]", "_", Path(source).name)[:64]
    return Location(source, cache / f"{label}-{_digest(source)}" / version, version)


def _stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    try:
        files = [path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES]
        stats = {path.name: path.stat() for path in sorted(files) if path.exists()}
    except OSError as error:
        raise damaged(folder, error) from None
    # A copy can keep a file's size and modification time, but not its change time.
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._building = trio.Lock()
        self._last_failure: tuple[Location, SpectreError] | None = None

    async def get(self, model: str) -> Location:
        earlier = self._last_failure
        location = await trio.to_thread.run_sync(locate, model, self._folder)
        if await _exists(location):
            return location
        async with self._building:
            # Calls that waited for a build share its failure, rather than each repeating it.
            failure = self._last_failure
            if failure is not None and failure is not earlier and failure[0] == location:
                raise copy.copy(failure[1])
            if not await _exists(location) and (error := await _build(location)):
                self._last_failure = location, error
                raise copy.copy(error)
        return location


async def _exists(location: Location) -> bool:
    return await trio.to_thread.run_sync(os.path.isdir, location.folder)


async def _build(location: Location) -> SpectreError | None:
    arguments = [location.source, str(location.folder), str(os.getpid())]
    try:
        status, report = await _run_module("spectre_adapters.local._build", arguments)
    except OSError as error:
        why = str(error)
    else:
        if status == 0:
            return None
        try:
            return SpectreError(**json.loads(report), dispatch=Dispatch.NOT_SENT)
        except ValueError:
            why = f"exit status {status}"
    return SpectreError(
        "provider_error",
        f"the process that converts {location.source} failed ({why}): check the free memory and "
        "the installation of the local extra",
        dispatch=Dispatch.NOT_SENT,
    )


async def _run_module(module: str, arguments: list[str]) -> tuple[int, bytes]:
    # Not trio.run_process, which would wrap a KeyboardInterrupt in an exception group.
    child = await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for this process to act on.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    assert child.stdout is not None
    try:
        output = b"".join([chunk async for chunk in child.stdout])
        return await child.wait(), output
    finally:
        with trio.CancelScope(shield=True):
            child.terminate()
            with trio.move_on_after(_SECONDS_TO_TIDY_UP):
                await child.wait()
            child.kill()
            await child.wait()
            await child.stdout.aclose()
