"""Fetches what a conversion needs from the Hugging Face Hub, into the Hub client's own cache."""

import errno
import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from spectre import SpectreError
from spectre_adapters.local._chat import Chat
from spectre_adapters.local._convert import read_architecture
from spectre_adapters.local._files import CHAT_FILES, CONFIG, WEIGHTS_INDEX, weight_files

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EFBIG)


def download(name: str) -> Path:
    print(f"Fetching {name} from the Hugging Face Hub", file=sys.stderr)
    folder = _fetch(name, None, [CONFIG, WEIGHTS_INDEX, *CHAT_FILES])
    # A model that cannot be used is refused before its weights are fetched.
    read_architecture(folder)
    Chat(folder)
    return _fetch(name, folder.name, weight_files(folder))


def _fetch(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files)
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise
        raise _explain(name, error) from None
    return Path(folder)


def _explain(name: str, error: Exception) -> SpectreError:
    cause = error.__cause__ or error
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in (error, cause)}
    if isinstance(error, HFValidationError) or statuses & {401, 403, 404}:
        return SpectreError(
            "model_not_found",
            f'"{name}" is neither a folder nor a model that you can read on the Hugging Face Hub: '
            "check the name, and set HF_TOKEN if the model is private or gated",
        )
    why = str(cause).partition("\n")[0] or type(cause).__name__
    return SpectreError(
        "model_download_failed",
        f"{name} could not be downloaded ({why}): check the network, or name a model's folder",
    )
