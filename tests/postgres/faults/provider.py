"""A provider whose every answer is different, and goes on whether or not anyone listens."""

import json
import re

import trio

from tests.crash.scene import Chat
from tests.postgres.faults.history import Generation
from tests.support.responses import Background

PIECES = 8
_PAUSE = 0.06


class Provider:
    def __init__(self, history, nursery):
        self._history = history
        self._nursery = nursery
        self._calls = []

    async def handle(self, request, reply):
        if found := re.search(r"resp_(\d+)", request.path):
            await self._calls[int(found[1])].handle(request, reply)
            return
        number, prompt = len(self._calls), json.dumps(request.json)
        pieces = [f"[{number}.{piece}]" for piece in range(PIECES)]
        dialect = Chat if "/chat/" in request.path else Background
        self._calls.append(call := dialect(pieces, ids=f"resp_{number}"))
        story = self._history.stories[re.search(r"run-\d+", prompt)[0]]
        story.generations.append(Generation(prompt.count("Again"), "".join(pieces)))
        self._nursery.start_soon(self._generate, call)
        await call.handle(request, reply)

    async def _generate(self, call):
        job = await call.job()
        for _ in range(PIECES):
            job.advance()
            await trio.sleep(_PAUSE)
        job.finish()
