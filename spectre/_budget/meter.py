"""The usage of one attempt while it runs, and the rule that cuts a provider which overruns."""

from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter

import attrs

from spectre._budget.estimate import speech_tokens, tokens_in
from spectre._budget.pricing import tier_named, to_nano, uses_in
from spectre._budget.reservation import HIGHEST_CAP, TOKENS_PER_SEARCH, Measure, Reservation
from spectre._errors.error import SpectreError
from spectre._values.request import Operation
from spectre._values.usage import FIGURES, UNAVAILABLE, Quality, Usage

# Far above the longest real token, so that only a runaway reply passes it.
_MOST_BYTES_PER_TOKEN = 128
_MOST_OF_ANYTHING = 10**10
_MOST_PARTS = 32
# A shorter wait for the first output is network latency, and is not billed as reasoning.
_LEAST_SILENCE = 0.1
_NO_PEAK = Usage()
_all_but_output = attrgetter(*attrs.fields_dict(Usage).keys() - {"output_tokens"})


@attrs.define
class Meter:
    """Counts an attempt's output, and merges that count with the usage that the provider reports.

    Every field is stored in a checkpoint, so that a resumed attempt goes on counting.
    """

    reservation: Reservation
    deltas: int = 0
    size: int = 0
    reported: Usage = UNAVAILABLE
    reported_at: int | None = None  # `deltas` when the provider last counted the output
    peak: Usage = _NO_PEAK  # the running usage at the last report
    overrun: str | None = None  # a limit that the provider's own counters have passed
    heard: float = 0  # seconds of live audio sent
    silence: float = 0  # seconds from the dispatch to the first output

    def add(self, deltas: int, size: int) -> None:
        self.deltas += deltas
        self.size += size

    def hear(self, seconds: float) -> None:
        """Count live audio that is about to be sent, or raise if it is not paid for."""
        most = self.reservation.most_audio
        if most is not None and round(self.heard + seconds, 6) > most:
            raise SpectreError(
                "budget_exceeded",
                f"the audio went past the {most:g} s that its limits allow: raise them",
            )
        self.heard += seconds

    def refusal(self, deltas: int, size: int) -> SpectreError | None:
        """The error that cuts the call if this much more output arrives, or `None` if that is
        allowed.

        A usage report that exceeds a limit cuts the call only when more output follows it. If the
        answer is already complete, cutting it would save nothing.
        """
        passed, cap = self.overrun, self.reservation.cap
        if cap is not None and self.reservation.limited:
            deltas, size = self.deltas + deltas, self.size + size
            if (deltas > cap and tokens_in(size) > cap) or size > cap * _MOST_BYTES_PER_TOKEN:
                passed = f"its cap of {cap} output tokens"
        if passed is None:
            return None
        return SpectreError(
            "budget_exceeded",
            f"{self.reservation.quote.model} went past {passed} and was cut: raise the limit, "
            "or check that the provider honours max_output_tokens",
        )

    def report(self, usage: Usage) -> None:
        figures = {name: value for name in FIGURES if (value := getattr(usage, name)) is not None}
        # An impossible figure is no reason to lose the answer: an estimate stands in for it.
        possible = {name: value for name, value in figures.items() if value <= _MOST_OF_ANYTHING}
        cached = max(usage.cache_read_tokens or 0, usage.cache_write_tokens or 0)
        doubtful = possible != figures or 0 < (usage.input_tokens or 0) < cached
        figures, quality = possible, Quality.ESTIMATED if doubtful else usage.quality
        # Servers that do not count tokens report zeros. A prompt or visible text cannot have zero
        # tokens, so such a figure is treated as missing.
        if not usage.input_tokens:
            figures.pop("input_tokens", None)
        if self.size and not usage.output_tokens:
            figures.pop("output_tokens", None)
        if "output_tokens" in figures:
            self.reported_at = self.deltas
        elif usage.quality is Quality.ESTIMATED and uses_in(usage):
            self.reported_at = None  # A hosted tool has run since the provider last counted.
        before, parts = self.reported, {**self.reported.parts, **usage.parts}
        tier = usage.service_tier or before.service_tier
        if self.reservation.quote.service_tier is None:  # Otherwise "default" overrules that.
            tier = tier_named(tier)
        self.reported = attrs.evolve(
            self.reported,
            **figures,
            quality=quality,
            parts={name: count for name, count in [*parts.items()][:_MOST_PARTS] if count},
            service_tier=tier,
        )
        if before.parts and uses_in(self.reported) < uses_in(before):
            # A use that had begun has turned out to be free.
            self.peak, self.overrun = attrs.evolve(self.peak, cost=None), None
        self.peak = self.running()
        self.overrun = self.overrun or self._passed()

    def only_count_up(self, reports: Sequence[Usage]) -> bool:
        """Whether the reports differ only in a rising output count that stays within every limit.

        If so, only the last of them needs to be applied.
        """
        counts = [report.output_tokens or 0 for report in reports]
        rest = _all_but_output(reports[0])
        if not counts[0] or counts != sorted(counts) or counts[-1] > _MOST_OF_ANYTHING:
            return False
        (trial := attrs.evolve(self)).report(reports[-1])
        return not trial.overrun and all(_all_but_output(one) == rest for one in reports)

    def running(self) -> Usage:
        """The usage so far. Its tokens never decrease, and once an estimate has raised them above
        the provider's own figures, its quality stays `estimated`.
        """
        if self.reservation.quote.is_speech:
            return self._of_speech(ended=False)
        reported, peak = self.reported, self.peak
        input_tokens = max(
            reported.input_tokens or self.reservation.quote.input_tokens, peak.input_tokens or 0
        )
        output_tokens = max(
            reported.output_tokens or 0, tokens_in(self.size), peak.output_tokens or 0
        )
        exact = (
            self.reported_at == self.deltas
            and peak.quality is Quality.PROVIDER
            and (input_tokens, output_tokens) == (reported.input_tokens, reported.output_tokens)
        )
        usage = self._usage(input_tokens, output_tokens, exact=exact)
        # A cost that the provider reported earlier does not include the output that came after it.
        costs = (usage.cost, peak.cost, None if exact else self._priced(usage))
        cost = max((cost for cost in costs if cost is not None), default=None)
        return usage if cost is usage.cost else attrs.evolve(usage, cost=cost)

    def stopped(self) -> Usage:
        """For a call that ended before the provider's totals came.

        The model may have reasoned unseen until its first output, and that is billed too.
        """
        usage, reservation = self._with_search_results(self.running()), self.reservation
        rate = reservation.quote.reasoning_rate if self.silence >= _LEAST_SILENCE else 0
        unseen = int(self.silence * rate)
        # The provider's count already includes the hidden reasoning if it came after the first
        # output, or if it lists reasoning tokens.
        if not unseen or self.reported_at or self.reported.reasoning_tokens:
            return usage
        most = reservation.cap or min(HIGHEST_CAP, reservation.sent_cap or HIGHEST_CAP)
        output_tokens = max(min(tokens_in(self.size) + unseen, most), usage.output_tokens or 0)
        return self._raised(usage, usage.input_tokens or 0, output_tokens)

    def _with_search_results(self, usage: Usage) -> Usage:
        """Add the input of the searches that the provider's figures do not cover yet."""
        if self.reported_at is not None or not (searches := usage.parts.get("web_search")):
            return usage
        input_tokens = (usage.input_tokens or 0) + searches * TOKENS_PER_SEARCH
        return self._raised(usage, min(input_tokens, _MOST_OF_ANYTHING), usage.output_tokens or 0)

    def _raised(self, usage: Usage, input_tokens: int, output_tokens: int) -> Usage:
        more = self._usage(input_tokens, output_tokens, exact=False)
        costs = (usage.cost, self._priced(more))
        return attrs.evolve(more, cost=max((c for c in costs if c is not None), default=None))

    @property
    def has_totals(self) -> bool:
        """Whether the provider has counted all the output so far."""
        return self.reported_at == self.deltas and self.reported.output_tokens is not None

    def final(self) -> Usage:
        """For a call that the provider ended: its own totals, if it sent them."""
        if self.reservation.quote.is_speech:
            return self._of_speech(ended=True)
        reported = self.reported
        if not self.has_totals:
            return self._with_search_results(self.running())
        return self._usage(
            reported.input_tokens or self.reservation.quote.input_tokens,
            reported.output_tokens or 0,
            exact=reported.input_tokens is not None,
        )

    def _of_speech(self, *, ended: bool) -> Usage:
        """The usage of a transcription.

        Providers count either tokens or seconds. Their count is used if the model has a price for
        that unit, and otherwise the usage is estimated from the length of the audio.
        """
        reported, quote = self.reported, self.reservation.quote
        audio_price = quote.prices and quote.prices.input_audio
        if audio_price and reported.input_tokens and "input_audio" not in reported.parts:
            parts = {**reported.parts, "input_audio": reported.input_tokens}
            reported = attrs.evolve(reported, parts=parts, quality=Quality.ESTIMATED)
        counted = reported.total_tokens is not None or reported.audio_seconds is not None
        if ended and counted and (quote.prices is None or self._priced(reported) is not None):
            return self._with_cost(reported)
        own = round(self.heard, 2) if quote.operation is Operation.LISTEN else quote.audio_seconds
        seconds = max(reported.audio_seconds or 0, own if not ended else 0) or own
        estimate = attrs.evolve(
            reported,
            audio_seconds=seconds,
            input_tokens=max(reported.input_tokens or 0, speech_tokens(seconds)[0]),
            output_tokens=max(reported.output_tokens or 0, tokens_in(self.size)),
            quality=Quality.ESTIMATED,
        )
        return self._with_cost(estimate)

    def _usage(self, input_tokens: int, output_tokens: int, *, exact: bool) -> Usage:
        reported, quote = self.reported, self.reservation.quote
        guessed = quote.uncounted(reported) if reported.input_tokens else quote.media
        shares = {
            kind: min(quote.media[kind], input_tokens) for kind in guessed if kind in quote.media
        }
        quality = reported.quality if exact and not guessed else Quality.ESTIMATED
        stated = (reported.input_tokens, reported.output_tokens, reported.quality)
        if not shares and (input_tokens, output_tokens, quality) == stated:
            return self._with_cost(reported)
        usage = attrs.evolve(
            reported,
            parts={**shares, **reported.parts},
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            quality=quality,
        )
        return self._with_cost(usage)

    def _with_cost(self, usage: Usage) -> Usage:
        """The service tier is the one that the provider names, or else the one asked for."""
        quote = self.reservation.quote
        if (tier := tier_named(usage.service_tier or quote.service_tier)) != usage.service_tier:
            usage = attrs.evolve(usage, service_tier=tier)
        return usage if quote.reports_cost and usage.cost is not None else quote.priced(usage)

    def _priced(self, usage: Usage) -> Decimal | None:
        quote = self.reservation.quote
        return None if quote.prices is None else quote.priced(usage).cost

    def _passed(self) -> str | None:
        reservation, reported = self.reservation, self.reported
        if not (reservation.limited or reservation.ceilings):
            return None
        counted = self._usage(reported.input_tokens or 0, reported.output_tokens or 0, exact=True)
        if reservation.limited and (counted.output_tokens or 0) > (reservation.cap or 0):
            return f"its cap of {reservation.cap} output tokens"
        used = {
            Measure.INPUT: counted.input_tokens,
            Measure.TOTAL: counted.total_tokens,
            Measure.COST: to_nano(counted.cost or Decimal(0)),
        }
        for ceiling in reservation.ceilings:
            if (used.get(ceiling.measure) or 0) > ceiling.left:
                return f"the {ceiling.measure} of {ceiling.name}"
        return None
