"""Recorded and synthetic provider streams, and the means to run a decoder over them.

A dialect plugs in with:

    @pytest.mark.parametrize("recording", recordings("anthropic"))
    def test_stream_gives_its_expected_outcome(recording):
        recording.check(ADAPTER)

Real recordings are kept beside the clone, or in the folder that `RECORDINGS` names.
"""

import itertools
import json
import os
import random
from pathlib import Path

import attrs
import pytest
from hypothesis import strategies as st

from spectre import Message, SpectreError
from spectre.adapter import (
    Bounds,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderFailed,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
    Request,
)
from spectre_adapters.http._errors import status_error

ROOT = Path(__file__).resolve().parents[2]
QUIRKS = ROOT / "tests" / "adapters" / "quirks"
RECORDED = Path(os.getenv("RECORDINGS") or ROOT.parent / "shared" / "streams" / "recorded")
REQUEST = Request(model="m", messages=(Message("user", "Hello"),))

_ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no recordings in {RECORDED}"))
_OUTPUT = (ProviderDelta, ProviderReasoning, ProviderArguments)
_APART = ("quality", "parts", "unpriced")
_FIGURES = ("input_tokens", "output_tokens", "cache_read_tokens")


@attrs.frozen
class Outcome:
    """The events of one body, read as the runtime would read them."""

    events: list

    @property
    def text(self):
        """The provider's final text if it stated one, and else the deltas."""
        final = self.completed.final_text if self.completed else None
        return self.joined(ProviderDelta) if final is None else final

    @property
    def reasoning(self):
        return self.joined(ProviderReasoning)

    @property
    def completed(self):
        return next((e for e in self.events if isinstance(e, ProviderCompleted)), None)

    @property
    def error(self):
        return next((e.error for e in self.events if isinstance(e, ProviderFailed)), None)

    @property
    def code(self):
        """`None` for success."""
        if self.completed:
            return None
        return self.error.code if self.error else "provider_truncated"

    @property
    def usage(self):
        """The last known value of each figure."""
        reports = [attrs.asdict(e.usage) for e in self.events if isinstance(e, ProviderUsage)]
        usage = {k: v for r in reports for k, v in r.items() if v is not None and k not in _APART}
        parts = {name: count for r in reports for name, count in r["parts"].items()}
        parts = {name: count for name, count in parts.items() if count}
        return usage | {"parts": parts} if parts else usage

    def joined(self, kind):
        data = b"".join(_bytes(event.text) for event in self.events if isinstance(event, kind))
        halves = data.decode("utf-8", "surrogatepass").encode("utf-16-le", "surrogatepass")
        return halves.decode("utf-16-le", "replace")

    def comparable(self):
        return [vars(e.error) if isinstance(e, ProviderFailed) else e for e in self.events]


def _bytes(text):
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")


def decode(adapter, chunks, *, cursor=None, **limits):
    """Run a body, or a list of its chunks, through a new decoder, holding it to its contract."""
    bounds = Bounds(**limits)
    if isinstance(chunks, bytes):
        chunks = cut(chunks, itertools.repeat(bounds.max_transport_chunk_bytes))
    decoder = adapter.decoder(adapter.compile(REQUEST), bounds, cursor)
    events = []
    for chunk in [*chunks, None]:
        batch = decoder.finish() if chunk is None else decoder.feed(chunk)
        while batch:
            assert len(batch) <= bounds.max_events_per_item
            events += batch
            batch = decoder.more()
    for position, event in enumerate(events):
        assert isinstance(event, ProviderStarted) == (position == 0 and cursor is None)
        if isinstance(event, ProviderCompleted | ProviderFailed):
            assert position == len(events) - 1
        if isinstance(event, _OUTPUT):
            assert 0 < len(_bytes(event.text)) <= max(bounds.max_delta_bytes, 3)
        else:
            # Only a delta may hold half a surrogate pair.
            json.dumps(event, default=_fields, ensure_ascii=False, allow_nan=False).encode()
    return Outcome(events)


def _fields(value):
    if isinstance(value, SpectreError):
        return vars(value)
    if attrs.has(type(value)):
        return attrs.asdict(value)
    return [getattr(value, name) for name in getattr(value, "__struct_fields__", ())]


def cut(body, sizes):
    chunks, start = [], 0
    for size in sizes:
        if start >= len(body):
            return chunks
        chunks.append(body[start : start + size])
        start += size
    return [*chunks, body[start:]] if start < len(body) else chunks


def chunkings(body):
    """Byte by byte where that is quick, line by line, and at seeded random places."""
    if len(body) < 5_000:
        yield cut(body, itertools.repeat(1))
    yield body.splitlines(keepends=True)
    rng = random.Random(len(body))
    for most in (40, 700, 9_000):
        yield cut(body, (rng.randint(1, most) for _ in itertools.count()))


def sse(*frames):
    """A body of `data:` events. Bytes are sent as they are, and anything else as JSON."""
    payloads = (f if isinstance(f, bytes) else json.dumps(f).encode() for f in frames)
    return b"".join(b"data: " + payload + b"\n\n" for payload in payloads)


@attrs.frozen
class Recording:
    name: str
    body: bytes = attrs.field(repr=False)
    label: dict = attrs.field(repr=False)

    def check(self, adapter, *, cursor=None, ignore=()):
        """Assert the labelled outcome, less the keys in `ignore`, under several chunkings."""
        if (status := self.label.get("status", 200)) != 200:
            outcome = Outcome([ProviderFailed(status_error(status, {}, self.body))])
        else:
            outcome = decode(adapter, self.body, cursor=cursor)
            for chunks in chunkings(self.body):
                assert decode(adapter, chunks, cursor=cursor).comparable() == outcome.comparable()
        expected = {k: v for k, v in self.label["expected"].items() if k not in ignore}
        if words := expected.pop("message_has", None):
            assert words in outcome.error.message
        calls = outcome.completed.tool_calls if outcome.completed else ()
        seen = {
            "fails": outcome.completed is None,
            "code": outcome.code,
            "finish": outcome.completed.finish if outcome.completed else "error",
            "text": outcome.text,
            "reasoning": outcome.reasoning or None,
            "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
            **{figure: outcome.usage.get(figure) for figure in _FIGURES},
        }
        assert {key: seen[key] for key in expected} == expected, outcome.error
        return outcome


def load(path):
    label = json.loads(path.with_suffix(".json").read_bytes())
    return Recording(path.stem, path.with_suffix(".sse").read_bytes(), label)


def recordings(dialect):
    """A dialect's quirks and recorded streams, as pytest parameters."""
    paths = [*sorted(QUIRKS.glob(f"{dialect}/*.sse")), *sorted(RECORDED.glob(f"{dialect}/*.sse"))]
    found = [pytest.param(load(path), id=path.stem) for path in paths]
    return found if RECORDED.is_dir() else [*found, _ABSENT]


def error_replies():
    """Recorded error replies of every dialect, each with a `status` and a JSON `body`."""
    paths = sorted(RECORDED.glob("errors/*.json"))
    return [pytest.param(json.loads(path.read_bytes()), id=path.stem) for path in paths] or [
        _ABSENT
    ]


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 7, 10**30, 1e308, 0.5, float("inf"), "", "x", "\ud83d"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "error", "\udc22"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def damaged(draw, frames):
    """The frames, with a few values anywhere in them replaced by others of any type."""
    frames = json.loads(json.dumps(frames))
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(frames))
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        holder[key] = json.loads(json.dumps(draw(JSON_VALUES)))
    return frames


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
