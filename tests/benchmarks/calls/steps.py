"""The CPU of a step early in a long turn, and of one late in it. Prints its figures as JSON.

A step is timed from one call of the tool to the next. Turns are made one at a time.
"""

import asyncio
import itertools
import json
import statistics
import sys
import time

from tests.benchmarks.calls import callers
from tests.benchmarks.calls.loads import LOADS
from tests.benchmarks.calls.worker import url_of, verify
from tests.benchmarks.clients import Place


async def _measure(client, place, *, size, turns, store):
    marks, early, late = [], [], []
    async with callers.connect(
        url_of(place, "turn", size),
        place.folder,
        size,
        client=client,
        face="aio",
        store=store,
        api="openai-chat",
        on_tool_call=lambda: marks.append(time.process_time()),
    ) as caller:
        for number in range(1 + turns):
            call = LOADS["turn"].make(number, *size)
            marks.clear()
            verify(call, await caller.turn(call))
            steps = [after - before for before, after in itertools.pairwise(marks)]
            if number:  # The first turn warms up.
                tenth = max(1, len(steps) // 10)
                early += steps[:tenth]
                late += steps[-tenth:]
    return {"early": statistics.median(early), "late": statistics.median(late)}


if __name__ == "__main__":
    client, place, _, options = json.loads(sys.argv[1])
    print(json.dumps(asyncio.run(_measure(client, Place(*place), **options))))
