"""Keeps the clouds' SDKs to made-up credentials and loopback, and writes Amazon's event streams."""

import json
import os
import socket
import struct
from zlib import crc32

import pytest

_AMBIENT = ("AWS_", "BOTO_", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUD_ML_", "ANTHROPIC_", "APPENGINE_")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No SDK finds this machine's credentials, and a look-up of another host fails the test."""
    for name in list(os.environ):
        if name.startswith(_AMBIENT) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
    ):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("HOME", str(tmp_path))
    look_up, others = socket.getaddrinfo, []

    def only_loopback(host, *more, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "tests stay on loopback")
        return look_up(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not others


def header(name, value):
    name, value = name.encode(), value.encode()
    return bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value


def message(headers, payload):
    """`headers` are already encoded. A payload that is not bytes goes as JSON."""
    if not isinstance(payload, bytes):
        payload = json.dumps(payload).encode()
    data = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    data += struct.pack(">I", crc32(data)) + headers + payload
    return data + struct.pack(">I", crc32(data))


def event(kind, **fields):
    return message(header(":event-type", kind) + header(":message-type", "event"), fields)


def exception(kind, words):
    headers = header(":exception-type", kind) + header(":message-type", "exception")
    return message(headers, {"message": words})


def delta(index=0, **content):
    return event("contentBlockDelta", contentBlockIndex=index, delta=content)


def start(index, **content):
    return event("contentBlockStart", contentBlockIndex=index, start=content)


def stop(index):
    return event("contentBlockStop", contentBlockIndex=index)


def ending(reason="end_turn", **usage):
    usage = {"inputTokens": 5, "outputTokens": 2} | usage
    return event("messageStop", stopReason=reason) + event("metadata", usage=usage)


BEGINNING = event("messageStart", role="assistant")
HELLO = BEGINNING + delta(text="Hello") + stop(0) + ending()
