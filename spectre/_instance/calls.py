"""The two ways to see an admitted call through: as a Stream, or only to its Result."""

from spectre._instance import control
from spectre._instance.admission import admit
from spectre._instance.node import Node
from spectre._instance.prepared import Call
from spectre._instance.run import Run
from spectre._instance.stream import Stream
from spectre._session.audio import AudioPipe
from spectre._values.errors import SpectreError
from spectre._values.events import EventKind
from spectre._values.result import Result


async def stream(
    node: Node, key: str, call: Call, run_id: str | None, audio: AudioPipe | None = None
) -> Stream:
    admitted = await admit(node, key, call, run_id, detached=False, may_join=False, audio=audio)
    assert admitted.outlet is not None
    return Stream(node, admitted.ticket, admitted.outlet, enumerable=call.enumerable)


async def result(node: Node, key: str, call: Call, run_id: str | None) -> Result:
    """Cancelling this cancels the Run, unless it was there before."""
    admitted = await admit(node, key, call, run_id, detached=False, may_join=True)
    run = Run(node, key, admitted.ticket.run_id)
    if admitted.outlet is None:
        return await run.result()
    first = Stream(node, admitted.ticket, admitted.outlet)
    try:
        try:
            return await first.result()
        except SpectreError as error:
            if error.kind is not EventKind.SUPERSEDED:
                raise
        return await run.result()
    except SpectreError:
        raise
    except BaseException:
        control.abandon(node, admitted.ticket, "its caller was cancelled", any_epoch=True)
        await first.aclose()
        raise
