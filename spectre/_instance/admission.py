"""From a call to a Run: compile it, take a slot, reserve, and hand it to its first session."""

import hashlib
import logging
import secrets
import time

import attrs
import trio

from spectre._catalog.compile import Compiled, compile_request
from spectre._instance.node import Node
from spectre._instance.options import Options, specify
from spectre._instance.supervisor import Caller, Supervisor
from spectre._session.outlet import Outlet
from spectre._session.session import Session
from spectre._session.spec import Spec
from spectre._session.tenure import Tenure
from spectre._store import runs
from spectre._store.records import Claim, NewEpoch, NewRun, ReceiptPolicy
from spectre._values import checks, codec
from spectre._values.chat import Prompt
from spectre._values.errors import SpectreError
from spectre._values.receipts import ReceiptMode, Receipts

_log = logging.getLogger("spectre")


@attrs.frozen
class Ticket:
    """The right to one epoch's Stream. Only the token's digest is ever stored."""

    key: str
    run_id: str
    uid: str
    epoch: int
    seats: int
    token: str = attrs.field(factory=lambda: secrets.token_hex(16), repr=False)

    @property
    def token_digest(self) -> str:
        return hashlib.sha256(self.token.encode()).hexdigest()


@attrs.frozen
class Admitted:
    """`outlet` is `None` for a Run that drains itself, or that was there before."""

    ticket: Ticket
    outlet: Outlet | None
    enumerable: bool


async def admit(
    node: Node, key: str, prompt: Prompt, options: Options, *, detached: bool, may_join: bool
) -> Admitted:
    node.check_open()
    spec = specify(prompt, options, node.limits, node.retry)
    target = node.catalog.target(spec.request.model)
    target.source.credential()
    review = node.services.registry.review(spec)
    stored = storable(spec)
    compiled = compile_request(spec.request, target)

    # Time first, so that new rows go to one end of the store's indexes.
    uid = f"{time.time_ns() // 1000:013x}{secrets.token_hex(8)}"
    run_id = options.get("run_id")
    run_id = f"run_{uid}" if run_id is None else checks.name("run_id", run_id)
    ticket = Ticket(key, run_id, uid, 1, spec.limits.max_waiters)
    new = NewRun(
        uid=uid,
        key=key,
        run_id=run_id,
        digest=spec.digest(),
        sanitized=spec.markup is not None,
        receipts=_policy(node.services.receipts),
        duration=min(spec.limits.max_duration, spec.budget.duration or spec.limits.max_duration),
        first=NewEpoch(
            spec=stored,
            quote=compiled.quote(),
            budget=spec.budget,
            detached=detached,
            token_digest=None if detached else ticket.token_digest,
        ),
    )
    outlet = None if detached else Outlet(run_id, 1, spec.limits)
    admission = _Admission(node, spec, compiled, new, outlet, may_join)
    created: bool = await node.ask(key, admission.run)
    return Admitted(ticket, outlet if created else None, review.sanitizer.streamable)


def _policy(receipts: Receipts | None) -> ReceiptPolicy | None:
    if receipts is None:
        return None
    return ReceiptPolicy(receipts.mode is ReceiptMode.REQUIRED, receipts.include_text)


def storable(value: object) -> bytes:
    try:
        return codec.encode(value)
    except UnicodeEncodeError:
        problem = "holds a lone surrogate, which is not text: decode its source as UTF-8"
    except (TypeError, OverflowError, RecursionError) as error:
        problem = f"holds something that is not JSON ({error}): convert it"
    raise SpectreError("invalid_request", f"the request {problem}")


@attrs.frozen
class _Admission:
    node: Node
    spec: Spec
    compiled: Compiled
    new: NewRun
    outlet: Outlet | None
    may_join: bool

    async def run(self, supervisor: Supervisor, caller: Caller[bool]) -> None:
        node, new, outlet = self.node, self.new, self.outlet
        if (refusal := node.no_room(supervisor)) is not None:
            if not await node.store.write(runs.join, new, may_join=self.may_join):
                raise refusal
            caller.answer(False)
            return
        with node.slot(supervisor, new.uid):
            deadline = trio.current_time() + new.duration
            opened = await node.store.write(runs.admit, node.lease, new, may_join=self.may_join)
            if opened is None:
                caller.answer(False)
                return
            node.services.mail.set()
            _log.debug("run %s: admitted for %s", new.uid, self.compiled.target.address)
            claim = Claim(new.uid, node.lease.owner, fence=1)
            if caller.gone:
                if await node.store.write(runs.withdraw, claim):
                    return
                outlet = None
            timeout = self.spec.limits.commit_timeout
            tenure = Tenure(
                node.services, claim, new.key, new.run_id, new.receipts, deadline, timeout
            )
            session = Session(
                tenure, self.spec, self.compiled, epoch=1, attempt=1, opened=opened, outlet=outlet
            )
            caller.answer(True)
            await node.own(supervisor, session)
