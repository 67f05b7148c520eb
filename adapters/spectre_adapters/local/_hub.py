"""Fetches what a conversion needs from the Hugging Face Hub, into the Hub client's own cache."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import HFValidationError

from spectre import SpectreError
from spectre_adapters.local._chat import Chat
from spectre_adapters.local._convert import read_architecture
from spectre_adapters.local._files import CHAT_FILES, CONFIG, WEIGHTS_INDEX, weight_files

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EFBIG)


def download(name: str) -> Path:
    print(f"Fetching {name} from the Hugging Face Hub", file=sys.stderr)
    with _hub_errors(name):
        # First, because with no network this fails at once, where a download keeps retrying.
        info = model_info(name)
        folder = Path(hf_hub_download(name, CONFIG, revision=info.sha)).parent
    # A model that cannot be used is refused before its weights are fetched.
    read_architecture(folder)
    offered = {file.rfilename for file in info.siblings or ()}
    _fetch(name, folder, [file for file in (*CHAT_FILES, WEIGHTS_INDEX) if file in offered])
    Chat(folder)
    _fetch(name, folder, weight_files(folder))
    return folder


def _fetch(name: str, snapshot: Path, files: list[str]) -> None:
    # Not snapshot_download: its threads would leave their partial files behind on SIGTERM.
    with _hub_errors(name):
        for file in files:
            hf_hub_download(name, file, revision=snapshot.name)


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise
        raise _explain(name, error) from None


def _explain(name: str, error: Exception) -> SpectreError:
    cause = error.__cause__ or error
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in (error, cause)}
    if isinstance(error, HFValidationError) or statuses & {401, 403, 404}:
        return SpectreError(
            "model_not_found",
            f'"{name}" is neither a folder nor a safetensors model that you can read on the '
            "Hugging Face Hub: check the name, and set HF_TOKEN if the model is private or gated",
        )
    why = str(cause).partition("\n")[0] or type(cause).__name__
    return SpectreError(
        "model_download_failed",
        f"{name} could not be downloaded ({why}): check the network, or name a model's folder",
    )
