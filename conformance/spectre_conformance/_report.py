"""What the suite found."""

from collections import Counter
from typing import Literal

import attrs


@attrs.frozen
class Outcome:
    """`detail` is why a check was skipped, or a failure's rule, finding and fix, a line each."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""

    def __str__(self) -> str:
        if self.status == "failed":
            return "\n         ".join([f"FAILED   {self.check}", *self.detail.split("\n")])
        return f"{self.status:9}{self.check}{self.detail and ': '}{self.detail}"


@attrs.frozen
class Report:
    """One outcome for each check. Print it for a summary."""

    outcomes: tuple[Outcome, ...]

    @property
    def ok(self) -> bool:
        """No check failed. Some may have been skipped."""
        return all(outcome.status != "failed" for outcome in self.outcomes)

    def __bool__(self) -> bool:
        """As `ok`, so that `assert run(subject)` means what it seems to."""
        return self.ok

    def __str__(self) -> str:
        counts = Counter[str](outcome.status for outcome in self.outcomes)
        totals = ", ".join(f"{counts[word]} {word}" for word in ("passed", "failed", "skipped"))
        return "\n".join([*map(str, self.outcomes), totals])
