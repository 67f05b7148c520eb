"""The handle on one key: its calls, its Runs and its spending."""

import os
from collections.abc import Sequence
from typing import Unpack

import attrs

from spectre._instance import accounts, calls, embedding, transcription, waiting
from spectre._instance.admission import admit
from spectre._instance.lookout import Lookout
from spectre._instance.node import Node
from spectre._instance.observers import Observer
from spectre._instance.prepared import Prepared, generation
from spectre._instance.replay import Replay
from spectre._instance.run import Run
from spectre._instance.stream import Stream
from spectre._request.options import Options, RunOptions, checked
from spectre._session.audio import AudioPipe
from spectre._store import balances, views
from spectre._values import checks
from spectre._values.chat import Prompt
from spectre._values.errors import SpectreError
from spectre._values.events import EventKind
from spectre._values.messages import File
from spectre._values.money import Allowance, Period, Spending
from spectre._values.result import Result
from spectre._values.states import RunState
from spectre._values.status import RunStatus


class Instance:
    """One user, conversation or tenant. It reaches only its own Runs; the host picks the key."""

    __slots__ = ("_key", "_node")

    def __init__(self, node: Node, key: str) -> None:
        self._node = node
        self._key = checks.name("an instance key", key)

    @property
    def key(self) -> str:
        return self._key

    def __repr__(self) -> str:
        return f"<spectre.Instance key={self._key!r}>"

    async def stream(self, prompt: Prompt | Prepared, **options: Unpack[Options]) -> Stream:
        """Admit a call and return its Stream. A refusal is raised here; nothing is sent yet."""
        call = generation(self._node, prompt, options)
        return await calls.stream(self._node, self._key, call, options.get("run_id"))

    async def generate(self, prompt: Prompt | Prepared, **options: Unpack[Options]) -> Result:
        """Return the committed Result, or raise `SpectreError`. Cancelling this cancels the Run.

        If `run_id` names a Run of the same request, this waits for that one, and only waits.
        """
        call = generation(self._node, prompt, options)
        return await calls.result(self._node, self._key, call, options.get("run_id"))

    async def start(self, prompt: Prompt | Prepared, **options: Unpack[Options]) -> Run:
        """Begin a Run that drains itself and outlives its readers.

        If `run_id` names a Run of the same request, no second call is made.
        """
        node, run_id = self._node, options.get("run_id")
        call = generation(node, prompt, options)
        admitted = await admit(node, self._key, call, run_id, detached=True, may_join=True)
        return self.run(admitted.ticket.run_id)

    async def embed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """A Result whose `vectors` are those of `texts`, in order. Each batch is a Run."""
        given = {**checked(options, RunOptions), "dimensions": dimensions}
        return await embedding.embed(self._node, self._key, texts, given)

    async def transcribe(
        self,
        audio: File | bytes | str | os.PathLike[str],
        *,
        language: str | None = None,
        hint: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """The text of a whole recording. `hint` is names and terms that it is likely to hold."""
        given = {**checked(options, RunOptions), "language": language, "system": hint}
        return await transcription.transcribe(self._node, self._key, audio, given)

    async def listen(
        self,
        pipe: AudioPipe,
        *,
        language: str | None = None,
        hint: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Stream:
        """Transcribe live audio. Read the Stream while you feed the pipe: deltas are final text."""
        given = {**checked(options, RunOptions), "language": language, "system": hint}
        return await transcription.listen(self._node, self._key, pipe, given)

    def run(self, run_id: str) -> Run:
        """A handle on one of this key's Runs. Does no I/O."""
        return Run(self._node, self._key, run_id)

    async def resume(self, old: Stream) -> Stream:
        """The Stream of the epoch that recovery began after `old`, from its first character.

        Raises `stale_stream_handle` for another key's or store's handle, and for one whose epoch
        is still live here, was steered, or ended the Run.
        """
        node = self._node
        node.check_open()
        if not isinstance(old, Stream):
            raise checks.invalid("the handle to resume", "a Stream", old)
        ticket = old._ticket
        uid, epoch = ticket.uid, ticket.epoch
        if not await node.store.read(views.vouches, self._key, uid, epoch, ticket.token_digest):
            raise _stale("is not from this key and store")
        if old._node is node and not old._source.ended:
            raise _stale("is still live")
        with (
            node.watches.add(uid, seats=ticket.seats) as watch,
            waiting.at_most(node.limits.commit_timeout),
        ):
            ending = await Lookout(node, ticket.run_id, watch).ending(epoch)
        if ending.kind is EventKind.RESULT and old._source.cut_off:
            # Recovery had only to finish the commit, so the epoch is the same.
            successor = ticket
        elif ending.kind is not EventKind.SUPERSEDED:
            raise _stale(f"belongs to a Run that ended as {ending.kind}")
        elif await node.store.read(views.is_recovery, uid, epoch + 1):
            successor = attrs.evolve(ticket, epoch=epoch + 1)
        else:
            raise _stale("was replaced by a steer")
        return Stream(node, successor, Replay(node, successor), enumerable=old._enumerable)

    def observe(self) -> Observer:
        """Watch this key's Runs in this Runtime, without any text."""
        self._node.check_open()
        return Observer(self._node.lane, self._key)

    async def runs(
        self, *, state: RunState | str | None = None, limit: int = 50
    ) -> list[RunStatus]:
        """This key's newest Runs."""
        return await accounts.runs(self._node, self._key, state, limit)

    async def prune(self, *, older_than: float | None = None) -> int:
        """Delete this key's ended Runs, or those that ended `older_than` seconds ago or more.

        Returns how many. What they spent stays in the ledger.
        """
        return await accounts.prune(self._node, self._key, older_than)

    async def set_allowance(self, *allowances: Allowance | None) -> None:
        """Store this key's allowances, one per period. With none, the default ones apply."""
        await accounts.set_allowances(self._node, balances.scope_of(self._key), allowances)

    async def spending(self, per: Period | str | None = None) -> Spending:
        """By default, for the shortest period that has an allowance, or else for all time."""
        return await accounts.spending(self._node, balances.scope_of(self._key), per)


def _stale(why: str) -> SpectreError:
    return SpectreError("stale_stream_handle", f"this handle {why}: read the Run by its id instead")
