"""What became of each thing that a caller asked for."""

from enum import StrEnum

import attrs


class Disposition(StrEnum):
    NATIVE = "native"
    DROPPED = "dropped"
    REJECTED = "rejected"


@attrs.frozen
class Decision:
    """The fate of one request field, or of one part of it, such as `messages[2].content[0]`.

    A field that lost parts lists them in `components` and takes the worst of their dispositions.
    """

    field: str
    disposition: Disposition
    reason: str | None = None
    components: tuple["Decision", ...] = ()
