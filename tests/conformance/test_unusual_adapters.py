"""Sound adapters for providers with habits of their own. The suite must not fail them."""

import hmac
import json
import zlib
from pathlib import Path

import attrs
import httpx
import pytest

from spectre import Credential
from spectre.adapter import Bounds
from spectre_conformance import run
from spectre_conformance._checks import CHECKS
from tests.conformance.planted import on_httpx, on_kit, zenith
from tests.conformance.planted.bugs import edited

pytestmark = [
    pytest.mark.usefixtures("leaks"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


def statuses(subject, *checks):
    return {outcome.check: outcome.status for outcome in run(subject, *checks).outcomes}


def assert_sound(subject, *passes):
    report = run(subject)
    assert report.ok, str(report)
    assert {outcome.check for outcome in report.outcomes if outcome.status == "passed"} >= {*passes}


SIGNS = (
    '        return {"x-zenith-key": key} if key else {}',
    '        account, secret = key.split(":")\n'
    "        nonce = uuid.uuid4().hex\n"
    '        proof = hmac.digest(secret.encode(), nonce.encode(), "sha256").hex()\n'
    '        return {"authorization": f"Zenith {account}/{nonce}/{proof}"}',
)
PAIRS = ("account-one:secret-number-one", "account-two:secret-number-two")


def test_a_structured_key_that_signs_each_request():
    assert_sound(zenith.subject(edited(on_kit, *SIGNS), keys=PAIRS), "key", "key-rotation")


def test_without_its_form_of_key_such_an_adapter_fails_once_and_is_told_of_keys():
    report = run(zenith.subject(edited(on_kit, *SIGNS)))
    (failure,) = [outcome for outcome in report.outcomes if outcome.status == "failed"]
    assert "give the Subject keys" in failure.detail


def test_a_subject_that_swaps_in_a_key_of_its_own_is_told_of_keys_and_not_failed():
    adapter = edited(on_kit, *SIGNS)
    subject = zenith.subject(lambda e: adapter(attrs.evolve(e, api_key=lambda: PAIRS[0])))
    assert "key: not checked: give the Subject keys" in str(run(subject, "key"))


def test_a_key_that_shows_only_in_a_signature():
    steady = edited(on_kit, *SIGNS, "{account}/", "", "uuid.uuid4().hex", '"fixed"')
    assert statuses(zenith.subject(steady, keys=PAIRS), "key", "key-rotation") == {
        "key": "passed",
        "key-rotation": "passed",
    }
    with_nonce = edited(on_kit, *SIGNS, "{account}/", "")
    assert statuses(zenith.subject(with_nonce, keys=PAIRS), "key") == {"key": "skipped"}


def test_an_intercept_can_verify_a_signature():
    def verify(request):
        account, nonce, proof = request.headers["authorization"].split()[1].split("/")
        secret = dict(pair.split(":") for pair in PAIRS)[account]
        is_right = hmac.digest(secret.encode(), nonce.encode(), "sha256").hex() == proof
        return None if is_right else httpx.Response(403, json={"message": "bad signature"})

    def report(*edits):
        adapter = edited(on_kit, *SIGNS, *edits)
        return run(zenith.subject(adapter, keys=PAIRS, intercept=verify), "round-trip")

    assert report().ok
    assert "bad signature" in str(report("sha256", "sha1"))


def test_a_provider_that_takes_no_key():
    keyless = edited(on_kit, '{"x-zenith-key": key} if key else {}', "{}")
    assert statuses(zenith.subject(keyless, keys=()), "key", "not-sent", "error-secrets") == {
        "key": "skipped",
        "not-sent": "passed",
        "error-secrets": "passed",
    }


def test_an_adapter_that_checks_the_content_type():
    strict = edited(
        on_httpx,
        "        return Body(response, bounds",
        '        if response.headers["content-type"] != "application/x-zenith":\n'
        "            await response.aclose()\n"
        '            raise SpectreError("provider_protocol_error", "no stream")\n'
        "        return Body(response, bounds",
    )
    assert_sound(zenith.subject(strict, content_type="application/x-zenith"), "round-trip")


EXCHANGES = (
    '        headers = {"authorization": f"Bearer {self.endpoint.api_key()}", ',
    '        tokens, key = vars(self).setdefault("tokens", {}), self.endpoint.api_key()\n'
    "        if key not in tokens:\n"
    "            try:\n"
    '                given = await self.client.post(f"{url}/token", auth=("client", key))\n'
    "            except httpx.HTTPError as error:\n"
    "                raise SpectreError(\n"
    '                    "provider_unreachable", "no token", dispatch="not_sent", retryable=True\n'
    "                ) from error\n"
    '            tokens[key] = given.json()["token"]\n'
    '        headers = {"authorization": f"Bearer {tokens[key]}", ',
    "        if not response.is_success:\n",
    "        if response.status_code == 401:\n"
    "            await response.aclose()\n"
    "            self.tokens.clear()\n"
    "            response = await self.send(descriptor)\n"
    "        if not response.is_success:\n",
)


def grant(request):
    if request.url.path.endswith("/token"):
        return httpx.Response(200, json={"token": "a-fetched-token"})
    return None


def test_an_adapter_that_exchanges_its_key_for_a_token_and_again_after_a_401():
    subject = zenith.subject(edited(on_httpx, *EXCHANGES), intercept=grant)
    assert_sound(subject, "key", "key-rotation", "one-request", "statuses")


KEEPS_ONE_TOKEN = (
    "if key not in tokens:",
    "if not tokens:",
    "{tokens[key]}",
    "{[*tokens.values()][0]}",
)
QUOTES_THE_TOKEN = ('"no answer"', "f'no answer for {tokens[key]}'")


@pytest.mark.parametrize(
    ("check", "edit"), [("key-rotation", KEEPS_ONE_TOKEN), ("error-secrets", QUOTES_THE_TOKEN)]
)
def test_a_bug_with_a_token_is_still_caught(check, edit):
    subject = zenith.subject(edited(on_httpx, *EXCHANGES, *edit), intercept=grant)
    (outcome,) = run(subject, check).outcomes
    assert CHECKS[check].rule in outcome.detail


class Resolves(on_kit.Zenith):
    async def resolve_credential(self, given):
        form = {"client": given.parts["client"], "secret": given.parts["secret"]}
        return Credential((await self.fetch("POST", "/token", form, Bounds()))["token"])


CLIENTS = [Credential(parts={"client": "the-client", "secret": f"secret-{n}"}) for n in (1, 2)]


def test_a_credential_of_several_parts_that_the_kit_exchanges_for_a_token():
    subject = zenith.subject(Resolves, keys=CLIENTS, intercept=grant)
    assert_sound(subject, "key", "key-rotation", "not-sent", "error-secrets", "hang-up")


def test_a_token_that_is_fetched_and_never_sent_is_caught():
    class Forgets(Resolves):
        def headers(self, key):
            return {}

    report = run(zenith.subject(Forgets, keys=CLIENTS, intercept=grant), "key")
    assert "without the key that resolve_credential() gave" in str(report)


def test_an_adapter_that_requires_an_output_cap():
    capped = edited(
        on_kit,
        "        decisions = []\n",
        "        decisions = []\n"
        "        if request.max_output_tokens is None:\n"
        "            from spectre import SpectreError\n"
        '            raise SpectreError("invalid_request", "Zenith needs max_output_tokens")\n',
    )
    assert_sound(zenith.subject(capped), "options", "round-trip")


def binary(script):
    """Each frame begins and ends with line ends, and has more in its JSON."""
    for frame in zenith.frames(script):
        payload = json.dumps(frame, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode()
        checksum = zlib.crc32(payload).to_bytes(4)
        yield b"\n\r" + len(payload).to_bytes(4) + payload + checksum + b"\r\n"


@pytest.mark.parametrize("measured", ["size", "size + 12"], ids=["payload", "whole frame"])
def test_line_ends_inside_a_binary_frame(measured):
    source = Path(on_httpx.__file__).read_text()
    adapter = edited(
        on_httpx,
        source[source.index("        *blocks, ") : source.index("    def parse")],
        "        self.rest += item\n"
        "        while len(self.rest) >= 6 and not self.ended:\n"
        "            size = int.from_bytes(self.rest[2:6])\n"
        f"            if {measured} > self.bounds.max_parser_residual_bytes:\n"
        "                raise overflow()\n"
        "            if len(self.rest) < size + 12:\n"
        "                break\n"
        "            payload, self.rest = self.rest[6 : size + 6], self.rest[size + 12 :]\n"
        "            self.parse(payload)\n"
        "        return self.more()\n\n",
    )
    subject = attrs.evolve(zenith.subject(adapter), encode=binary)
    assert_sound(subject, "event-at-limit", "event-past-limit", "truncation", "malformed")


def test_an_adapter_that_compresses_a_body_with_a_nonce():
    adapter = edited(
        on_httpx,
        'request = self.client.build_request("POST", url, headers=headers, json=descriptor.body)',
        "import gzip\n"
        '        body = json.dumps({**descriptor.body, "nonce": uuid.uuid4().hex}).encode()\n'
        '        headers["content-encoding"] = "gzip"\n'
        "        content = gzip.compress(body)\n"
        '        request = httpx.Request("POST", url, headers=headers, content=content)',
    )
    checks = "messages", "options", "broken-connection"
    assert statuses(zenith.subject(adapter), *checks) == dict.fromkeys(checks, "passed")


def test_a_nonce_does_not_hide_an_option_that_is_lost():
    adapter = edited(
        on_httpx,
        "json=descriptor.body",
        'json={**descriptor.body, "seed": None, "nonce": uuid.uuid4().hex}',
    )
    assert statuses(zenith.subject(adapter), "options") == {"options": "failed"}
