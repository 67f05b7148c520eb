"""A transport that hands its items to a callback, while the Run's task sleeps."""

import pytest
import trio

from spectre.adapter import Decoder, Transport
from tests.support.fake import DONE, HANG, STARTED, Fake, collect, open_lab, text_of

pytestmark = pytest.mark.mock_clock


class Relaying(Transport):
    def __init__(self, inner):
        self._inner = inner

    async def receive(self):
        return await self._inner.receive()

    async def _relay_to(self, take):
        while take(await self._inner.receive()):
            pass

    async def aclose(self):
        await self._inner.aclose()


class Buffering(Decoder):
    """Gives every event from `more`, and none from `feed`."""

    def __init__(self):
        self._held = ()

    def feed(self, item):
        _, self._held = item
        return ()

    def more(self):
        events, self._held = self._held, ()
        return events


def relaying(fake, monkeypatch, wrap=Relaying):
    adapter, plain_open = fake.provider.api, fake.provider.api.open

    async def wrapped_open(*arguments):
        return wrap(await plain_open(*arguments))

    monkeypatch.setattr(adapter, "open", wrapped_open)
    return fake


async def test_what_a_decoder_holds_back_from_feed_is_shown_at_once(monkeypatch):
    fake = relaying(Fake([STARTED, "a", "b", "c", DONE, HANG]), monkeypatch)
    monkeypatch.setattr(fake.provider.api, "decoder", lambda *_: Buffering())
    async with open_lab(fake=fake) as lab:
        assert (await lab.generate()).text == "abc"


async def test_an_item_that_is_in_hand_when_a_steer_is_committed_is_not_shown(monkeypatch):
    class Late(Relaying):
        async def receive(self):
            with trio.CancelScope(shield=True):
                return await super().receive()

        _relay_to = Transport._relay_to

    fake = relaying(Fake([STARTED, "early", 1, "late", DONE], ["new", DONE]), monkeypatch, Late)
    async with open_lab(fake=fake) as lab:
        run = await lab.start()
        seen = []

        async def follow():
            seen.extend(await collect(run.follow()))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow)
            await trio.sleep(0.5)
            await run.steer("more")
    assert text_of(seen) == "earlynew"
