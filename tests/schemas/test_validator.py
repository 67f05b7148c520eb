"""No schema and no reply can hold the event loop, and the release's schemas still work."""

import json
import random
import socket
import threading

import jsonschema
import pytest
import trio

import spectre
from spectre._request import structured
from spectre._schemas import validator
from spectre._schemas.patterns import Deadline, OutOfTime, time_left
from tests.support.fake import DONE, open_lab, raised, usage

WORDS = {"type": "string", "pattern": r"^(\w+\s?)*$"}
TREE = {"type": "array", "items": {"$ref": "#"}}
EITHER = {"anyOf": [TREE, {**TREE, "minItems": 1}]}

SLOW, BAIT = "^(a|aa)+$", "a" * 90 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def nested(depth, value=1, wrap=lambda inner: [inner]):
    for _ in range(depth):
        value = wrap(value)
    return value


async def outcome(schema, value, **options):
    async with open_lab([json.dumps(value), usage(3, 1), DONE]) as lab:
        try:
            await lab.generate(output_schema=schema, **options)
        except spectre.SpectreError as error:
            return error
    return None


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (WORDS, "Café au lait", "A short history of the printing press in early modern Europe!"),
        ({"uniqueItems": True}, [{"n": n} for n in range(400)], [{"n": 1}, {"n": 1.0}]),
        ({"pattern": r"^\<[a-z]+\>$"}, "<b>", "b"),
        (TREE, nested(50, []), nested(50)),
        (EITHER, nested(40, []), nested(5)),
        ({"$defs": {"N": {"type": "integer"}}, "items": {"$ref": "#/$defs/N"}}, [1], ["1"]),
        ({"pattern": r"^(?=.*\d)\w+$"}, "a1", "ab"),
        ({"pattern": r"^(?P<x>a){,2}(?P=x)\Z"}, "aa", "ab"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, 4, 3),
        ({"$schema": "https://example.invalid/own", "type": "string"}, "a", 1),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "format": "postcode",
                "maxLength": 1,
            },
            "a",
            "ab",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_replies_are_judged_as_the_release_judged_them(schema, good, bad):
    assert await outcome(schema, good) is None
    error = await outcome(schema, bad)
    assert (error.code, error.usage.total_tokens) == ("invalid_output", 4)


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"$schema": [1]},
        {"pattern": "a{99999999999999}"},
        {"pattern": "("},
        {"properties": {"a": {"$ref": "#/$defs/missing"}}},
        {"$ref": "#"},
        {"const": {1, 2}},
        nested(2000, {}, lambda inner: {"items": inner}),
    ],
    ids=range(8),
)
async def test_a_bad_schema_is_refused_before_anything_is_sent(schema):
    async with open_lab([DONE]) as lab:
        assert (await lab.failure(output_schema=schema)).code == "invalid_request"
        assert (lab.fake.calls, await lab.user.runs()) == ([], [])


async def test_no_reference_is_ever_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        assert (await outcome({"$ref": url}, 1)).code == "invalid_request"
        assert await outcome({"$schema": url}, 1) is None
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "value"),
    [(EITHER, nested(60)), ({"pattern": "^(a|aa)+$"}, "a" * 90 + "!")],
    ids=["recursive", "backtracking"],
)
async def test_a_check_that_would_never_end_fails_its_run_while_others_go_on(schema, value):
    async with open_lab([json.dumps(value), DONE], ["fine", DONE]) as lab:
        run = await lab.start(output_schema=schema, limits=spectre.Limits(commit_timeout=2))
        async with run.follow() as events:
            while (await anext(events)).kind != "inference_completed":
                pass
        assert (await lab.generate()).text == "fine"
        assert (await run.status()).state == "running"
        assert (await raised(run.result())).code == "commit_timeout"


def fault(schema, value, seconds=60):
    with Deadline(seconds).applied():
        return validator.fault_in(json.dumps(value), schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {SLOW: True}}, {BAIT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: True}}, {BAIT: 1}),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {SLOW: {}}}]}, {BAIT: 1}),
        ({"propertyNames": {"pattern": SLOW}}, {BAIT: 1}),
        ({"$schema": DRAFT_7, "pattern": SLOW, "items": {"$ref": "#"}}, [BAIT]),
        ({"$schema": DRAFT_7, **EITHER}, nested(60)),
        ({"unevaluatedItems": False, "items": True}, [0] * 300_000),
    ],
    ids=range(7),
)
def test_no_keyword_escapes_the_deadline(schema, value):
    with pytest.raises(OutOfTime):
        fault(schema, value, 0.05)


async def test_a_keys_slow_checks_hold_up_nobody_elses_and_stop_when_they_are_cancelled():
    threads, stopped = set(), threading.Semaphore(0)

    def endless():
        try:
            while True:
                if time_left() > 1:
                    threads.add(threading.get_ident())
        finally:
            if threading.get_ident() in threads:
                stopped.release()

    def slow():
        while time_left() < 1:
            pass
        return "done"

    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(structured.bounded, endless, "greedy", 100)
        assert await structured.bounded(slow, "modest", 100) == "done"
        assert await structured.fault_in("1", {"type": "integer"}, "greedy", 100) is None
        nursery.cancel_scope.cancel()
    assert len(threads) == 4
    for _ in threads:
        assert await trio.to_thread.run_sync(lambda: stopped.acquire(timeout=30))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2028-02-29"], ["next Tuesday", "2027-02-29", "20270105", "2027-01-05\n"]),
        ("date-time", ["2027-01-05T10:00:00Z", "2027-01-05T10:00:00.5"], ["2027-01-05", "noon"]),
        ("time", ["10:00:00+01:00", "10:00:00"], ["25:00:00", "10 am"]),
        ("duration", ["P1Y2M", "PT1.5S", "P2W", "-P1DT2H"], ["P", "PT", "P1H", "3 days"]),
        ("email", ["a.b+c@x.example", '"a b"@x.example'], ["a@", "a b@x.example", "a..b@x", "a"]),
        ("idn-email", ["åse@blå.example"], ["åse"]),
        ("hostname", ["a-1.example", "localhost"], ["-a.example", "a..b", "a" * 64, "blå.no", ""]),
        ("idn-hostname", ["blå.example"], ["blå example"]),
        ("ipv4", ["192.0.2.1"], ["192.0.2.256", "192.0.2"]),
        ("ipv6", ["2001:db8::1"], ["2001:db8:::1", "192.0.2.1"]),
        (
            "uri",
            ["https://u:p@x.example:8/a%20b?c=d/e#f", "urn:a:b", "http://[::1]/", "file:///a"],
            ["x.example/a", "https://x.example/a b", "http://x:port/", "http://x/%zz", "a:b#c#d"],
        ),
        ("uri-reference", ["../a?b", "#a", "", "//x/a:b"], ["a b", "1:a", "\\a"]),
        ("iri", ["https://blå.example/ø"], ["/ø"]),
        ("iri-reference", ["/ø"], ["ø ø"]),
        ("uuid", ["123e4567-e89b-12d3-A456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
        ("json-pointer", ["", "/a~1b/0"], ["a", "/a~"]),
        ("relative-json-pointer", ["0#", "1/a"], ["/a", "01"]),
        ("decimal", ["19.99", "-1e3"], ["twelve", "1,5"]),
        ("postcode", ["anything"], []),
    ],
)
def test_a_known_format_is_checked_and_any_other_is_an_annotation(name, good, bad):
    passed = [value for value in (*good, 7, *bad) if fault({"format": name}, value) is None]
    assert passed == [*good, 7]


@pytest.mark.mock_clock
async def test_a_reply_in_the_wrong_format_is_repaired():
    schema = {"type": "object", "properties": {"due": {"type": "string", "format": "date"}}}
    async with open_lab(['{"due": "soon"}', DONE], ['{"due": "2027-01-05"}', DONE]) as lab:
        result = await lab.generate(output_schema=schema, repairs=1)
    assert result.text == '{"due": "2027-01-05"}'
    assert "'date'" in lab.fake.calls[1].request.messages[-1].text


def test_a_price_is_a_multiple_of_a_cent():
    assert not any(fault({"multipleOf": 0.01}, cents / 100) for cents in range(-50, 3000))
    assert all(fault({"multipleOf": 0.01}, price) for price in (19.995, 1e-9))


def test_the_replaced_keywords_judge_as_jsonschemas_own_do():
    choose = random.Random(1)

    def value(depth):
        if not depth or choose.random() < 0.2:
            return choose.choice([1, 1.0, True, "1", None, 0, False])
        if choose.random() < 0.3:
            return [value(depth - 1) for _ in range(choose.randrange(4))]
        return {name: value(depth - 1) for name in choose.sample(["a", "ab", "b"], 2)}

    def schema(depth, references=True):
        if not depth:
            return choose.choice([True, False, {}, {"type": "integer"}, {"required": ["a"]}])

        def inner():
            return schema(choose.randrange(depth), references)

        words = {name: inner() for name in ("additionalProperties", "unevaluatedProperties")}
        words |= {name: [inner(), inner()] for name in ("allOf", "anyOf", "oneOf")}
        words |= {name: {"a": inner()} for name in ("properties", "patternProperties")}
        words |= {"if": inner(), "then": inner(), "else": inner(), "uniqueItems": True}
        words |= {"dependentSchemas": {"b": inner()}} | (
            {"$ref": "#/$defs/d"} if references else {}
        )
        return dict(choose.sample(list(words.items()), 3))

    for _ in range(1500):
        whole = {"unevaluatedProperties": False, **schema(2), "$defs": {"d": schema(1, False)}}
        one = value(2)
        theirs = jsonschema.Draft202012Validator(whole).is_valid(one)
        assert (fault(whole, one) is None) == theirs, (whole, one)


async def test_a_large_prompt_is_hashed_and_compiled_off_the_event_loop():
    async with open_lab([DONE]) as lab:
        adapter, on_loop = lab.fake.provider.api, []
        compile_ = adapter.compile

        def spy(self, request):
            on_loop.append(trio.lowlevel.in_trio_task())
            return compile_(self, request)

        adapter.compile = spy
        await lab.generate("small")
        budget = spectre.Budget(output_tokens=5)
        await lab.generate([{"role": "user", "content": "a"}] * 5000, budget=budget)
    assert on_loop == [True, False, False]
