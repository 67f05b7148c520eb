"""A stand-in for a Responses server with background mode, and the events that it sends.

    provider = Background(["Hello,", " world"])
    async with serve(provider.handle) as server:
        ...
        job = await provider.job()
        job.advance()  # "Hello,"
        job.drop()
        job.finish()

A job generates when the test says so, whether or not anyone is connected.
"""

import json
from urllib.parse import parse_qs, unquote, urlsplit

import trio

INPUT_TOKENS = 12


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


def message(text, id="msg", **fields):
    return {
        "type": "message",
        "id": id,
        "content": [{"type": "output_text", "text": text}],
    } | fields


def ending(*output, status="completed", tokens=3, id="resp", **fields):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": tokens}
    response = {"id": id, "status": status, "output": list(output), "usage": usage, **fields}
    return event(status, response=response)


def numbered(frames):
    return [frame | {"sequence_number": number} for number, frame in enumerate(frames)]


def wire(frames):
    return "".join(f"event: {f['type']}\ndata: {json.dumps(f)}\n\n" for f in frames).encode()


class Job:
    """One generation. `said` holds the pieces of text that it has produced."""

    def __init__(self, id, body, pieces, changed):
        self.id = id
        self.body = body
        self.said = []
        self.status = "in_progress"
        self.accepted = False
        self.drops = 0
        self._pieces = list(pieces)
        self._changed = changed

    def accept(self):
        """Let the reply begin, which tells the client the id."""
        self.accepted = True
        self._changed()

    def advance(self, count=1):
        if self.status == "in_progress":
            self.said = self._pieces[: len(self.said) + count]
        self.accept()

    def finish(self):
        self.advance(len(self._pieces))
        self.end("completed")

    def end(self, status):
        if self.status == "in_progress":
            self.status = status
        self._changed()

    def drop(self):
        """Cut the connections that are open now."""
        self.drops += 1
        self._changed()

    @property
    def snapshot(self):
        if self.status == "in_progress":
            return {"id": self.id, "status": self.status, "output": []}
        output = message("".join(self.said))
        return ending(output, status=self.status, tokens=len(self.said), id=self.id)["response"]

    @property
    def events(self):
        frames = [
            event("created", response={"id": self.id, "status": "queued"}),
            event("output_item.added", output_index=0, item=message("")),
            *(
                event("output_text.delta", output_index=0, item_id="msg", delta=t)
                for t in self.said
            ),
        ]
        if self.status == "completed":
            frames.append(
                event("output_item.done", output_index=0, item=self.snapshot["output"][0])
            )
        if self.status in ("completed", "failed"):
            frames.append(event(self.status, response=self.snapshot))
        return numbered(frames)


class Background:
    """Every job says `pieces`. Unless `gated`, it says them at once.

    `refusals` maps `generate`, `resume`, `poll` or `cancel` to the status that it gets. `calls`
    lists those words as they came, refused or not, and `resumed_after` the places asked for.
    """

    def __init__(self, pieces, *, gated=True, ids="resp_{}"):
        self.pieces = pieces
        self.gated = gated
        self.refusals = {}
        self.jobs = []
        self.calls = []
        self.resumed_after = []
        self._ids = ids
        self._change = trio.Event()

    @property
    def generations(self):
        """How many requests asked for a new answer."""
        return self.calls.count("generate")

    async def until(self, condition):
        while not condition():
            await self._change.wait()

    async def job(self, position=0):
        await self.until(lambda: len(self.jobs) > position)
        return self.jobs[position]

    async def handle(self, request, reply):
        url = urlsplit(request.path)
        query, (id, *action) = parse_qs(url.query), url.path.split("/")[3:] or [None]
        job = next((job for job in self.jobs if job.id == unquote(id or "")), None)
        call = self._name(request.method, action, query)
        self.calls.append(call)
        self._changed()
        if call in self.refusals or (job is None and call != "generate"):
            error = {"error": {"message": f"no {call} for you"}}
            wait = {"retry-after": "600"} if self.refusals.get(call) in (429, 503) else None
            await reply.whole(self.refusals.get(call, 404), error, wait)
        elif call == "generate":
            job = Job(self._ids.format(len(self.jobs)), request.json, self.pieces, self._changed)
            self.jobs.append(job)
            if not self.gated:
                job.finish()
            await self._stream(job, 0, reply)
        elif call == "resume":
            self.resumed_after.append(after := int(query["starting_after"][0]))
            await self._stream(job, after + 1, reply)
        else:
            if call == "cancel":
                job.end("cancelled")
            await reply.whole(200, job.snapshot)

    def frames(self, job):
        """The wire form of all that a job has produced."""
        return [wire([frame]) for frame in job.events]

    @staticmethod
    def _name(method, action, query):
        if method == "POST":
            return "cancel" if action == ["cancel"] else "generate"
        return "resume" if query.get("stream") == ["true"] else "poll"

    async def _stream(self, job, position, reply):
        drops = job.drops
        await self.until(lambda: job.accepted or job.drops > drops)
        while job.drops == drops:
            change = self._change
            if fresh := self.frames(job)[position:]:
                position += len(fresh)
                await reply.send(b"".join(fresh))
            elif job.status != "in_progress":
                return
            else:
                await change.wait()
        await reply.cut()

    def _changed(self):
        self._change.set()
        self._change = trio.Event()
