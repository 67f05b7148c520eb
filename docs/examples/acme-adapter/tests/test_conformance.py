import json

from acme_adapter import AcmeAdapter

from spectre_conformance import Recording, Subject
from spectre_conformance.pytest import AdapterTests


def encode(script):
    ending = {
        "reason": "limit" if script.finish == "length" else "done",
        "tokens_in": script.input_tokens,
        "tokens_out": script.output_tokens,
    }
    if script.error:
        ending = {"error": {"message": script.error}}
    for frame in *({"text": text} for text in script.deltas), ending:
        yield f"data: {json.dumps({'id': script.request_id, **frame})}\n\n".encode()


# Paste in, or read from a file, what the provider really sends.
GREETING = b"""\
: connected

data: {"id": "r1", "text": "Hello"}

data: {"id": "r1", "reason": "done", "tokens_in": 3, "tokens_out": 1}

"""

subject = Subject(
    AcmeAdapter, encode, recordings=[Recording("greeting", GREETING, finish="stop", text="Hello")]
)


class TestAcme(AdapterTests):
    subject = subject
