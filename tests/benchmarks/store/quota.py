"""A provider that enforces a rate over a sliding window, and notes every request."""

import contextlib
import functools
import math
import statistics
import threading
import time
from typing import NamedTuple

import trio

from tests.support import chat
from tests.support.server import serve

SECONDS_OF_AN_ANSWER = 0.2


class Arrival(NamedTuple):
    at: float
    key: str
    run_id: str
    tokens: int
    served: bool


class Quota:
    """A prompt begins with its key, its Run's id, and the tokens that its answer is to have.

    Four characters of it are a token. A request is charged in full when it arrives.
    """

    def __init__(self, requests, tokens, per):
        self.requests, self.tokens, self.per = requests, tokens, per
        self.arrivals = []

    def served(self, after, until):
        return [one for one in self.arrivals if one.served and after < one.at <= until]

    def used(self):
        """The mean share of the tighter limit, over all spans from the first call to the last."""
        first, last = self.arrivals[0].at, self.arrivals[-1].at - self.per
        starts = [first + (last - first) * step / 1000 for step in range(1000)]
        spans = [self.served(start, start + self.per) for start in starts]
        tokens = statistics.mean(sum(one.tokens for one in span) for span in spans)
        return max(statistics.mean(map(len, spans)) / self.requests, tokens / self.tokens)

    async def _handle(self, request, reply):
        prompt, now = request.json["messages"][0]["content"], time.monotonic()
        key, run_id, output, _ = prompt.split(maxsplit=3)
        usage = (len(prompt) // 4, int(output))
        window = self.served(now - self.per, now)
        tokens = sum(one.tokens for one in window) + sum(usage)
        fits = len(window) < self.requests and tokens <= self.tokens
        self.arrivals.append(Arrival(now, key, run_id, sum(usage), fits))
        if not fits:
            headers = {"retry-after": math.ceil(window[0].at + self.per - now)}
            await reply.whole(429, {"error": {"message": "Rate limit reached"}}, headers)
            return
        await reply.send(chat.frame("Begun."))
        await trio.sleep(SECONDS_OF_AN_ANSWER)
        await reply.send(chat.frame(" End", finish="stop", usage=usage) + chat.END)

    @contextlib.contextmanager
    def serving(self):
        """Gives its URL. It runs in a thread."""
        ready, stop, urls = threading.Event(), threading.Event(), []

        async def run():
            async with serve(self._handle) as server:
                urls.append(f"{server.url}/v1")
                ready.set()
                await trio.to_thread.run_sync(stop.wait)

        thread = threading.Thread(target=functools.partial(trio.run, run))
        thread.start()
        try:
            assert ready.wait(30)
            yield urls[0]
        finally:
            stop.set()
            thread.join()
