"""The sanitizer's cost on ordinary text, and its growth on hostile text.

Run `python -m tests.benchmarks.sanitizer`. It fails if, for any hostile input, the cost of a
character more than doubles when the input is eight times as long.
"""

import sys
import time
import tracemalloc
from functools import partial

from spectre._sanitize import Markup, Sanitizer

SENTENCE = ["The", " ferry", " leaves", " at", " noon", ",", " weather", " permitting", "."]
PROSE = [*SENTENCE * 5, "\n\n"] * 500
HOSTILE = {
    "brackets": "<",
    "brackets, broken": "<" * 1000 + "x",
    "partial tags": "<thi<al>x</al>",
    "long attributes": "<think " + "a" * 300,
    "unclosed blocks": "<think>",
    "near closers": "<think></think x",
    "stray closers": "</al>",
    "square brackets": "[" * 1000 + "x",
    "brackets in a tag": "<al " + "[TH" * 90,
    "markers in a tag": "<al " + "[/THINK]" * 30,
    "unclosed markers": "[THINK]◁think▷<|channel>thought",
    "near headers": "<|channel|>final " + "a" * 30 + "<|constrain|>",
    "wrappers": "<|end|>",
    "short thoughts": "<think>a</think>",
    "private thoughts": "<think>a<al>b</think>",
    "comments": "<!--",
    "backticks": "`",
    "spans": "`<al/>\\",
    "fences": "```\n<al/>\n",
    "spaces": " ",
    "newlines": "\n",
    "control lines": "\nACT:",
}
SMALL, GROWTH = 8_000, 8


class EveryOther:
    def sanitize(self, text):
        return text[::2]

    def init_stream(self):
        return None

    def sanitize_chunk(self, state, text):
        return text[1::2]

    def finish_stream(self, state):
        return ""


def nanoseconds(work):
    timings = []
    for _ in range(3):
        start = time.process_time_ns()
        work()
        timings.append(time.process_time_ns() - start)
    return min(timings)


def whole(sanitizer, text):
    sanitizer.terminal(text, cut_short=False)
    sanitizer.reasoning(text, cut_short=False)


def stream(sanitizer, chunks):
    lane = sanitizer.incremental(len)
    for chunk in chunks:
        lane.feed(chunk)
    lane.finish()


def lanes(sanitizer, text):
    tokens = [text[at : at + 4] for at in range(0, len(text), 4)]
    return [
        nanoseconds(partial(whole, sanitizer, text)) / len(text),
        nanoseconds(partial(stream, sanitizer, [text])) / len(text),
        nanoseconds(partial(stream, sanitizer, tokens)) / len(text),
    ]


def main():
    default = Sanitizer(Markup(), [], structured=False)
    for name, work in {
        "one token a call": partial(stream, default, PROSE),
        "merged": partial(stream, default, ["".join(PROSE)]),
        "terminal": partial(whole, default, "".join(PROSE)),
        "as reasoning": partial(stream, default, ["<think>", *PROSE]),
    }.items():
        print(f"prose, {name}: {nanoseconds(work) / len(PROSE):.0f} ns a token")

    tracemalloc.start()
    idle = [default.incremental() for _ in range(10_000)]
    print(f"an idle lane: {tracemalloc.get_traced_memory()[0] // len(idle)} bytes")
    tracemalloc.stop()

    markup = Markup(comments=True, control_prefixes=["ACT:"])
    everything = Sanitizer(markup, [("half", EveryOther(), {})], structured=False)
    print(f"\nns a character with every option on (and its ratio to 1/{GROWTH} of the input)")
    print(f"{'':18}{'terminal':>16}{'merged':>16}{'by token':>16}")
    worst = 0
    for name, unit in HOSTILE.items():
        small, large = (
            lanes(everything, f"a{unit * (size // len(unit))}<al/>z")
            for size in (SMALL, SMALL * GROWTH)
        )
        ratios = [after / before for before, after in zip(small, large, strict=True)]
        cells = (f"{cost:9.0f} ({ratio:4.2f})" for cost, ratio in zip(large, ratios, strict=True))
        print(f"{name:18}{''.join(cells)}")
        worst = max(worst, *ratios)
    return worst > 2


if __name__ == "__main__":
    sys.exit(main())
