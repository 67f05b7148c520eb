"""A model, as a deployment declares it."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.money import Prices
from spectre._values.rate import Rate


class ModelKind(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"
    TRANSCRIBE = "transcribe"


# Each inner tuple is one set of prices that is enough for a whole bill.
_PRICED_BY: Mapping[ModelKind, tuple[tuple[str, ...], ...]] = {
    ModelKind.GENERATE: (("input", "output"),),
    ModelKind.EMBED: (("input",),),
    ModelKind.TRANSCRIBE: (("audio_minute",), ("input", "output")),
}


def _kind(kind: ModelKind | str) -> ModelKind:
    return checks.member(ModelKind, "kind", kind)


@attrs.frozen(kw_only=True)
class Model:
    """What a provider's model takes and costs. docs/configuration.md explains each field.

    A request that goes against a declaration is refused before any provider work. `None` declares
    nothing, and so refuses nothing.
    """

    name: str = attrs.field(kw_only=False, validator=checks.word)
    kind: ModelKind = attrs.field(default=ModelKind.GENERATE, converter=_kind)
    prices: Prices | None = attrs.field(default=None, validator=checks.a(Prices))

    rate: Rate | None = attrs.field(default=None, validator=checks.a(Rate))
    inputs: tuple[str, ...] | None = attrs.field(
        default=None,
        converter=checks.optional_listed,
        validator=checks.some_of("text", "image", "audio", "video", "file"),
    )
    outputs: tuple[str, ...] | None = attrs.field(
        default=None,
        converter=checks.optional_listed,
        validator=checks.some_of("text", "image", "audio", "video"),
    )
    family: str | None = attrs.field(default=None, validator=checks.word)
    tools: bool | None = attrs.field(default=None, validator=checks.flag)
    structured_output: bool | None = attrs.field(default=None, validator=checks.flag)
    reasoning: str | None = attrs.field(
        default=None, validator=checks.one_of("none", "toggle", "always")
    )
    reasoning_rate: float = attrs.field(default=200, validator=checks.measure)
    prefill: bool = attrs.field(default=False, validator=checks.flag)
    explicit_cache: bool = attrs.field(default=False, validator=checks.flag)
    custom_dimensions: bool = attrs.field(default=False, validator=checks.flag)
    space: str | None = attrs.field(default=None, validator=checks.word)

    max_input_tokens: int | None = attrs.field(default=None, validator=checks.positive_count)
    max_output_tokens: int | None = attrs.field(default=None, validator=checks.positive_count)
    max_batch: int | None = attrs.field(default=None, validator=checks.positive_count)
    input_token_bound: int | None = attrs.field(default=None, validator=checks.positive_count)

    lifecycle: str = attrs.field(
        default="active", validator=checks.one_of("active", "deprecated", "retired")
    )
    replacement: str | None = attrs.field(default=None, validator=checks.word)

    def __attrs_post_init__(self) -> None:
        choices = _PRICED_BY[self.kind]
        if self.prices is not None and not any(
            all(getattr(self.prices, price) is not None for price in choice) for choice in choices
        ):
            needed = ", or ".join(" and ".join(choice) for choice in choices)
            raise SpectreError(
                "invalid_request",
                f'prices of "{self.name}", whose kind is {self.kind}, must have {needed}',
            )
