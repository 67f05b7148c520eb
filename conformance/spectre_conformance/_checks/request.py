"""Checks that what a caller asks for reaches the provider, or is reported as not sent."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import attrs

from spectre import (
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from spectre.adapter import Capability
from spectre_conformance._bench import Bench
from spectre_conformance._check import Breach, Skip, check, noting, show
from spectre_conformance._sent import Sender, changed

_ROLES = ("user", "assistant", "user", "assistant", "user")
_TURNS = ("First turn é.", "Second turn.", "Third turn.", "Fourth turn.", "Fifth turn.")
_PNG, _JPEG, _PDF = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0", b"%PDF-1.7\n"
# What str() makes of bytes, and of the arguments in `_used_tool`.
_PYTHON_TEXT = re.compile(r"""(\A|base64,)b['"]|\{'city': """)
_SAMPLING = ("temperature", "top_p", "top_k", "seed")


def _schema(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


_WEATHER = Tool("weather", "Tells the weather.", _schema("city"))
_CLOCK = Tool("clock", "Tells the time.", _schema("zone"))

# Values to try for each field. Each must give a different request on the wire.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "system": ("Be brief.", "Be kind."),
    "max_output_tokens": (201, 202),
    "temperature": (0.3, 0.7),
    "top_p": (0.4, 0.8),
    "top_k": (17, 29),
    "seed": (4217, 4218),
    "stop": (("END", "FIN"), ("HALT", "FIN"), ("END", "HALT")),
    "tools": (
        (_WEATHER, _CLOCK),
        (_WEATHER,),
        (attrs.evolve(_WEATHER, name="forecast"),),
        (attrs.evolve(_WEATHER, description="Tells the forecast."),),
        (attrs.evolve(_WEATHER, parameters=_schema("town")),),
        (attrs.evolve(_WEATHER, parameters=_schema("city") | {"required": []}),),
    ),
    "tool_choice": ("auto", "none", "required", "weather", "clock"),
    "output_schema": (_schema("city"), _schema("town")),
    "reasoning_effort": ("none", "high"),
    "cache_prefix": (False, True),
    "context_tokens": (8192, 65_536),
    "parallel_tool_calls": (False, True),
    "max_tool_calls": (3, 5),
    "service_tier": ("flex", "priority"),
    "verbosity": ("low", "high"),
    "safety_identifier": ("user-1", "user-2"),
}
# What else a request needs for a field to mean anything.
_SETTINGS: dict[str, dict[str, Any]] = {
    "tool_choice": {"tools": (_WEATHER, _CLOCK)},
    "parallel_tool_calls": {"tools": (_WEATHER, _CLOCK)},
    "max_tool_calls": {"tools": (_WEATHER, _CLOCK)},
    "reasoning_effort": {"max_output_tokens": 32_000},
    "cache_prefix": {"system": "Be brief."},
}


def _chat(*turns: Message) -> dict[str, Any]:
    return {"messages": turns}


def _history(at: int, content: str | list[str], role: str | None = None) -> dict[str, Any]:
    """Five turns, of which one is changed."""
    turns = list(map(Message, _ROLES, _TURNS))
    turns[at] = Message(role or _ROLES[at], [content] if isinstance(content, str) else content)
    return _chat(*turns)


@check(
    "Every message reaches the provider: in order, with its role and its exact text.",
    "Put all of request.messages in the body, or add a Decision for what the wire cannot carry.",
    needs="descriptor-reuse",
)
async def messages(bench: Bench) -> None:
    sender, usual = Sender(bench), _history(0, _TURNS[0])
    for what, at, one, other in (
        *((f"the text of turn {at}", at, usual, _history(at, "Other.")) for at in range(5)),
        ("the role of a turn", 1, usual, _history(1, _TURNS[1], "user")),
        ("a letter outside ASCII", 0, usual, _history(0, _TURNS[0].replace("é", "ñ"))),
        ("the space before a text", 0, usual, _history(0, " " + _TURNS[0])),
        ("the space after a text", 0, usual, _history(0, _TURNS[0] + "\n")),
        ("a turn's second text", 0, _history(0, ["A", "B"]), _history(0, ["A", "C"])),
        ("a system turn's text", 0, _history(0, "A", "system"), _history(0, "B", "system")),
    ):
        await sender.expect_difference(what, f"messages[{at}]", one, other)
    # Some wires have a field of its own for the last turn.
    text = str(list((await sender.send(**usual)).values.values()))
    places = [text.index(turn) for turn in _TURNS[:-1] if turn in text]
    if places != sorted(places):
        raise Breach("the turns in another order")


@check(
    "The model's name reaches the provider.",
    'Send request.model. If the address alone selects it, add a dropped Decision for "model".',
    needs="messages",
)
async def model(bench: Bench) -> None:
    sender, name = Sender(bench), bench.subject.model
    other = {"model": f"{name}-2"}
    if Capability.SELF_HOSTED in bench.capabilities:
        if (await sender.send()).values == (await sender.send(**other)).values:
            raise Skip("the adapter is self_hosted and names no model")
    else:
        await sender.expect_difference("the model", "model", {}, other)


@check(
    "Each option that is listed in fields reaches the provider, or is reported as unsent.",
    "Send it, even if it is 0. Otherwise take it out of fields, or add a Decision for it.",
    needs="messages",
)
async def options(bench: Bench) -> None:
    sender, claimed = Sender(bench), bench.adapter.fields
    with noting("with no output cap"):
        await sender.send(max_output_tokens=None)
    if Capability.SELF_HOSTED in bench.capabilities:
        # A self-hosted server caches prompts without being asked, and no bill depends on it.
        claimed = claimed - {"cache_prefix"}
    for name in filter(claimed.__contains__, _OPTIONS):
        setting = {key: value for key, value in _SETTINGS.get(name, {}).items() if key in claimed}
        if name == "tool_choice" and not setting:
            raise Breach("tool_choice in fields without tools")
        with noting(f"with {name} set"):
            for one, other in itertools.combinations(_OPTIONS[name], 2):
                what = f"{name} ({_difference(one, other)})"
                await sender.expect_difference(
                    what, name, {**setting, name: one}, {**setting, name: other}
                )
            if name in _SAMPLING:
                await _expect_in_place(sender, name)
    if "system" in claimed:
        one, other = ({"system": "Be brief.", **_history(0, text, "system")} for text in "AB")
        await sender.expect_difference("a system turn beside system", "messages[0]", one, other)
    if "prefill" in claimed:
        one, other = (
            {"prefill": True, **_chat(Message("user", "Count."), Message("assistant", start))}
            for start in ("One", "Zero")
        )
        await sender.expect_difference("the start of the answer", "prefill", one, other)
    if bench.adapter.reserved is not None:
        added = attrs.evolve(bench.descriptor, body={**bench.descriptor.body, "added": "by-user"})
        if "by-user" not in str(await sender.transmit(added)):
            raise Breach("a request without what json_set added to the descriptor's body")


def _difference(one: Any, other: Any) -> str:
    if isinstance(one, tuple) and isinstance(one[0], Tool):
        names = [n for n in attrs.fields_dict(Tool) if getattr(one[0], n) != getattr(other[0], n)]
        return f"a tool's {names[0]}" if names else "the second tool"
    return "its properties" if isinstance(one, dict) else f"{one!r} or {other!r}"


async def _expect_in_place(sender: Sender, name: str) -> None:
    """A number is not sent under another option's name, and 0 is not taken for no value."""
    one, other = [await sender.send(**{name: value}) for value in _OPTIONS[name]]
    if one.reports(name) or other.reports(name):
        return
    paths = changed(one.values, other.values)
    for path, wrong in itertools.product(paths, set(_SAMPLING) - {name}):
        if path.rpartition(".")[2].replace("_", "").lower() == wrong.replace("_", ""):
            raise Breach(f"{name} sent as {path}")
    if name in ("temperature", "seed"):
        zero = await sender.send(**{name: 0})
        if not any(zero.values.get(path) == 0 for path in paths):
            await sender.expect_difference(f"{name} (0 or None)", name, {name: 0}, {})


@check(
    "Each part of a message reaches the provider, or is reported as unsent.",
    "Send it as plain JSON data, or add a dropped or rejected Decision with its path.",
    needs="options",
)
async def parts(bench: Bench) -> None:
    sender = Sender(bench)
    offered = {"tools": (_WEATHER, _CLOCK)} if "tools" in bench.adapter.fields else {}
    # An adapter that fetches a URL itself must find nothing but the suite's server.
    site = bench.server.url if bench.server else "https://media.invalid"
    for what, at, one, other in _variants(site):
        with noting(f"while varying {what}"):
            await sender.expect_difference(what, f"messages[{at}]", offered | one, offered | other)
            for path, value in (await sender.send(**offered | one)).values.items():
                if path.startswith("body.") and _PYTHON_TEXT.search(str(value)):
                    raise Breach(f"{show(value)} as {path}, which is what str() makes of a value")
    photo = await sender.send(**_showing(Image(data=_JPEG, media_type="image/jpeg")))
    if any(value == "png" or "image/png" in str(value) for value in photo.values.values()):
        raise Breach("a JPEG image that is sent as a PNG")
    image = Image(data=_PNG, media_type="image/png")
    detailed, strict = attrs.evolve(image, detail="low"), {"tools": (_strict(_WEATHER), _CLOCK)}
    for attribute, place, plain, refined in (
        ("Message.name", "messages[0].name", _named(None), _named("ada")),
        ("Image.detail", "messages[0].content[1].detail", _showing(image), _showing(detailed)),
        ("Text.phase", "messages[1].content[0].phase", _phased(None), _phased("commentary")),
        ("Tool.strict", "tools[0].strict", offered, strict),
    ):
        if attribute in bench.adapter.fields:
            with noting(f"though fields lists {attribute}"):
                await sender.expect_difference(attribute, place, plain, refined)


def _named(name: str | None) -> dict[str, Any]:
    return _chat(Message("user", "Look.", name=name))


def _phased(phase: str | None) -> dict[str, Any]:
    answer = Message("assistant", [Text("Looking.", phase=phase)])
    return _chat(Message("user", "Look."), answer, Message("user", "Go on."))


def _strict(tool: Tool) -> Tool:
    return attrs.evolve(tool, strict=True)


def _showing(*shown: Part) -> dict[str, Any]:
    return _chat(Message("user", ["Look.", *shown]))


def _used_tool(
    name: str = "weather", city: str = "Oslo", gave: str | Part = "Rain.", *, failed: bool = False
) -> dict[str, Any]:
    return _chat(
        Message("user", "Look."),
        Message("assistant", ToolCall("call_a", name, {"city": city})),
        Message("tool", ToolResult("call_a", gave, is_error=failed)),
    )


def _used_tools(*results: tuple[str, str]) -> dict[str, Any]:
    """Each result is the id of its call, and its text."""
    return _chat(
        Message("user", "Look."),
        Message("assistant", [ToolCall("call_a", "weather"), ToolCall("call_b", "clock")]),
        Message("tool", [ToolResult(*result) for result in results]),
    )


def _thought(word: str) -> dict[str, Any]:
    trace = Reasoning(text=word, id=f"rs_{word}", signature=word)
    return _chat(
        Message("user", "Look."), Message("assistant", [trace, "Yes."]), Message("user", "Go on.")
    )


def _variants(site: str) -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    """What varies, in which turn, and the two requests."""
    png, other_png = (Image(data=_PNG + end, media_type="image/png") for end in (b"1", b"2"))
    pdf, other_pdf = (File(data=_PDF + end, media_type="application/pdf") for end in (b"1", b"2"))
    yield "an image's data", 0, _showing(png), _showing(other_png)
    yield "a file's data", 0, _showing(pdf), _showing(other_pdf)
    for what, kind, suffix in ("an image's URL", Image, "png"), ("a file's URL", File, "pdf"):
        one, other = (_showing(kind(url=f"{site}/{name}.{suffix}")) for name in "ab")
        yield what, 0, one, other
    yield "earlier reasoning", 1, _thought("hmm"), _thought("aha")
    yield "an earlier call's name", 1, _used_tool(), _used_tool(name="clock")
    yield "an earlier call's arguments", 1, _used_tool(), _used_tool(city="Bergen")
    yield "a tool's result", 2, _used_tool(), _used_tool(gave="Snow.")
    both = _used_tools(("call_a", "Rain."), ("call_b", "Noon."))
    yield "the second result", 2, both, _used_tools(("call_a", "Rain."), ("call_b", "Dusk."))
    yield "the call of each result", 2, both, _used_tools(("call_b", "Rain."), ("call_a", "Noon."))
    yield "a result's is_error", 2, _used_tool(), _used_tool(failed=True)
    yield "an image in a result", 2, _used_tool(gave=png), _used_tool(gave=other_png)
