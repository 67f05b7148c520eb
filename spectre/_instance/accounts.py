"""What an Instance and a Runtime both do to their share of the store."""

from spectre._instance.node import Node
from spectre._store import balances, housekeeping, views
from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.money import Allowance, Period, Spending, period
from spectre._values.states import RunState
from spectre._values.status import RunStatus

# Short transactions, so that live Runs can commit in between.
_DELETES_PER_COMMIT = 500


async def set_allowances(node: Node, scope: str, given: tuple[Allowance | None, ...]) -> None:
    allowances = [allowance for allowance in given if allowance is not None]
    for allowance in allowances:
        if not isinstance(allowance, Allowance):
            raise checks.invalid("each allowance", "a spectre.Allowance", allowance)
    if len({allowance.per for allowance in allowances}) < len(allowances):
        raise SpectreError("invalid_request", "two allowances have the same period: merge them")
    node.check_open()
    await node.store.write(balances.set_allowances, scope, allowances)


async def spending(node: Node, scope: str, per: Period | str | None) -> Spending:
    node.check_open()
    return await node.store.read(balances.spending, scope, None if per is None else period(per))


async def runs(
    node: Node, key: str | None, state: RunState | str | None, limit: int
) -> list[RunStatus]:
    if not checks.is_count(limit):
        raise checks.invalid("limit", "a whole number", limit)
    wanted = None if state is None else checks.member(RunState, "state", state)
    node.check_open()
    return await node.store.read(views.newest, key, wanted, limit)


async def prune(node: Node, key: str | None, older_than: float | None) -> int:
    if older_than is not None and not (checks.is_number(older_than) and older_than >= 0):
        raise checks.invalid("older_than", "a number of seconds", older_than)
    deleted, batch = 0, _DELETES_PER_COMMIT
    while batch == _DELETES_PER_COMMIT:
        node.check_open()
        batch = await node.store.write(housekeeping.prune, key, older_than, _DELETES_PER_COMMIT)
        deleted += batch
    return deleted
