import json

from acme_adapter import AcmeAdapter

from spectre_conformance import Subject
from spectre_conformance.pytest import AdapterTests


def encode(script):
    ending = {
        "reason": "limit" if script.finish == "length" else "done",
        "tokens_in": script.input_tokens,
        "tokens_out": script.output_tokens,
    }
    for frame in *({"text": text} for text in script.deltas), ending:
        yield f"data: {json.dumps({'id': script.request_id, **frame})}\n\n".encode()


subject = Subject(AcmeAdapter, encode)


class TestAcme(AdapterTests):
    subject = subject
