"""Reading what a user wrote: a deployment file, a file of jobs, or piped input."""

import json
import os
from collections.abc import Callable


def read_text(
    source: str | os.PathLike[str] | Callable[[int], bytes],
    most_bytes: int,
    mistake: Callable[[str], Exception],
) -> str:
    """`source` is a path, or the `read` or `readline` method of a binary stream.

    `mistake` makes the exception to raise, from the end of a sentence about the source.
    """
    try:
        if callable(source):
            data = source(most_bytes + 1)
        else:
            with open(source, "rb") as file:
                data = file.read(most_bytes + 1)
    except OSError as error:
        raise mistake(f"cannot be read ({str(error.strerror).lower()}): check the path") from None
    if len(data) > most_bytes:
        raise mistake(f"is over {most_bytes:,} bytes: send less at a time")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise mistake(f"is not UTF-8 text at line {line}: save it as UTF-8") from None
