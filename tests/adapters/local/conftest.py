import pytest

from spectre import Message
from spectre.adapter import Bounds, Endpoint, ProviderDelta, Request
from spectre_adapters.local import LocalAdapter
from spectre_adapters.local._convert import convert
from tests.support.tiny_model import write_tiny_model


class Driver:
    """Calls an adapter as a session does."""

    def __init__(self, **wire):
        self.adapter = LocalAdapter(Endpoint(name="local", wire={"threads": 1, **wire}))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.adapter.aclose()

    def compile(self, model, prompt="Hi", prefix=None, **options):
        messages = (Message("user", prompt),)
        if prefix:
            messages, options["prefill"] = (*messages, Message("assistant", prefix)), True
        return self.adapter.compile(Request(model=str(model), messages=messages, **options))

    async def events(self, model, prompt="Hi", **options):
        descriptor = self.compile(model, prompt, **options)
        decoder = self.adapter.decoder(descriptor, Bounds())
        transport = await self.adapter.open(descriptor, Bounds())
        events = []
        try:
            while (item := await transport.receive()) is not None:
                events += decoder.feed(item)
                while batch := decoder.more():
                    events += batch
        finally:
            await transport.aclose()
        return events

    async def ask(self, model, prompt="Hi", **options):
        """The answer's text, finish and output tokens."""
        *events, totals, completed = await self.events(model, prompt, **options)
        text = "".join(event.text for event in events if isinstance(event, ProviderDelta))
        return text, completed.finish, totals.usage.output_tokens


@pytest.fixture
def local():
    return Driver


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECTRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return tmp_path / "cache" / "models"


@pytest.fixture
def converted(tmp_path_factory):
    """Makes a folder in CTranslate2's format, without the cost of a child process."""

    def make(**options):
        target = tmp_path_factory.mktemp("converted")
        convert(write_tiny_model(tmp_path_factory.mktemp("source"), **options), target)
        return target

    return make
