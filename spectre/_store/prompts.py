"""Storing, reading and deleting the request of a Run, as the `pieces` of a chain.

A large request takes many short writes, so that it holds nobody up. The Run is admitted with the
first, and always refers to the last link so far. It is deleted in the same way, from the end. So
whenever a process dies, every stored piece belongs to some Run, and goes with the last of those.
"""

from collections.abc import Sequence

from spectre import _threads
from spectre._store import balances, format, pieces, rows, statements
from spectre._store.database import Query, among
from spectre._store.pieces import Piece
from spectre._store.records import Claim
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.messages import Message

_BYTES_PER_WRITE = 1_000_000
_PIECES_PER_WRITE = 200
_FEW_PIECES, _FEW_BYTES = 4, 8000
_PIECES_PER_READ = 16  # of the longest

_CHAIN = """WITH RECURSIVE chain (id, parent, piece, depth) AS (
        SELECT id, parent, piece, 1 FROM links WHERE id = ({}) UNION ALL
        SELECT links.id, links.parent, links.piece, depth + 1
        FROM chain JOIN links ON links.id = chain.parent {}
    ) SELECT id, parent, piece, (SELECT length(data) FROM pieces WHERE digest = piece)
    FROM chain {} ORDER BY depth"""
_WHOLE_CHAIN = _CHAIN.format("?", "", "")
_UNSHARED = """NOT EXISTS (SELECT 1 FROM runs WHERE prompt = {0}.id AND uid <> ?)
    AND NOT EXISTS (SELECT 1 FROM links AS child WHERE child.parent = {0}.id AND child.id <> {1})"""
_OWN_END = _CHAIN.format(
    f"""SELECT id FROM links AS head WHERE id = (SELECT prompt FROM runs WHERE uid = ?)
    AND {_UNSHARED.format("head", "''")}""",
    f"WHERE depth < {_PIECES_PER_WRITE} AND {_UNSHARED.format('links', 'chain.id')}",
    "",
)


def stored_links(prompt: Sequence[Piece]) -> list[Query]:
    """The query for which links are stored. It samples a few, mostly near the chain's end.

    A short prompt needs none. It is stored again, which changes nothing that was there.
    """
    if len(prompt) <= _FEW_PIECES and sum(len(piece.data) for piece in prompt) <= _FEW_BYTES:
        return []
    back = (*range(1, 9), *(2**power for power in range(4, len(prompt).bit_length())))
    links = tuple(prompt[-distance].link for distance in back if distance <= len(prompt))
    return [Query(f"SELECT id FROM links WHERE id IN {among(links)}", links)]


async def begin(tx: Tx, run: StoredRun, prompt: Sequence[Piece]) -> int:
    """Reuse the pieces that the key has, and store some more. Returns how many are now stored."""
    if not prompt:
        return 0
    shared = 0
    if query := stored_links(prompt):
        found = {link for (link,) in (await tx.read(*query))[0]}
        shared = max((n for n, piece in enumerate(prompt, 1) if piece.link in found), default=0)
    return _add(tx, run, prompt, shared)


async def extend(tx: Tx, claim: Claim, prompt: Sequence[Piece], stored: int) -> int:
    run = await tx.claimed(claim)
    balances.lock_key(tx, run.instance)
    return _add(tx, run, prompt, stored)


def _add(tx: Tx, run: StoredRun, prompt: Sequence[Piece], stored: int) -> int:
    if stored:
        tx.change.add(statements.LINK_EXISTS, run.instance, link=prompt[stored - 1].link)
    room = _BYTES_PER_WRITE
    for piece in prompt[stored : stored + _PIECES_PER_WRITE]:
        if (room := room - len(piece.data)) < 0:
            break
        add, key = tx.change.add, run.instance
        add(statements.INSERT_PIECE, key, digest=piece.digest, data=piece.data)
        add(statements.INSERT_LINK, key, id=piece.link, parent=piece.parent, piece=piece.digest)
        stored += 1
    run.prompt, run.has_whole_prompt = prompt[stored - 1].link, stored == len(prompt)
    tx.save(run)
    return stored


async def read(tx: Tx, run: StoredRun) -> bytes | None:
    """The encoded `Spec`, or `None` if its owner went away before all of it was stored."""
    return (await read_each(tx, [run]))[run.uid]


async def request_of(tx: Tx, uid: str) -> bytes | None:
    """The encoded `Spec`, if the store has all of it."""
    found = await tx.all(f"{rows.SELECT_RUNS} WHERE uid = ? AND prompt IS NOT NULL", uid)
    return await read(tx, rows.parse_row(found[0])) if found else None


async def messages_in(spec: bytes | None) -> tuple[tuple[Message, ...], bool]:
    """The messages of an encoded `Spec`, and whether it has guards."""
    return await _threads.by_size(spec, format.decode_prompt, spec) if spec else ((), False)


async def read_each(tx: Tx, runs: Sequence[StoredRun]) -> dict[str, bytes | None]:
    """The same for several Runs, by their uids. A piece that they share is read once."""
    chains = await tx.read(*(Query(_WHOLE_CHAIN, (run.prompt,)) for run in runs)) if runs else []
    found: dict[str, bytes] = {}
    unread = list({digest: size for chain in chains for _, _, digest, size in chain}.items())
    while unread:
        batch: list[str] = []
        room = _PIECES_PER_READ * pieces.LONGEST
        while unread and room > 0 and len(batch) < _PIECES_PER_WRITE:
            digest, size = unread.pop()
            batch.append(digest)
            room -= size or 0
        sql = f"SELECT digest, data FROM pieces WHERE digest IN {among(batch)}"
        found.update(await tx.all(sql, *batch))
    specs = {}
    for run, chain in zip(runs, chains, strict=True):
        data = [found.get(digest, b"") for _, _, digest, _ in reversed(chain)]
        specs[run.uid] = await _threads.by_size(data, pieces.join, data)
    return specs


def own_end(uid: str) -> Query:
    """The last links of a Run's chain that nothing else refers to, from the end."""
    return Query(_OWN_END, (uid, uid, uid))


async def shorten(tx: Tx, run: StoredRun) -> bool:
    """Delete some of what only this Run refers to. Returns whether that was all of it.

    If so, the caller deletes the Run in this same write.
    """
    (own,) = await tx.read(own_end(run.uid))
    balances.lock_key(tx, run.instance)
    room, deleted = _BYTES_PER_WRITE, 0
    for link, parent, digest, size in own:
        if (room := room - (size or 0)) < 0:
            break
        tx.change.add(statements.DELETE_LINK, run.instance, link=link)
        tx.change.add(statements.DELETE_PIECE_IF_UNUSED, run.instance, digest=digest)
        tx.change.size += size or 0
        run.prompt, deleted = parent, deleted + 1
    if run.prompt is not None and (deleted < len(own) or deleted == _PIECES_PER_WRITE):
        tx.save(run)
        return False
    if run.prompt is not None:
        # If the link's other Runs were deleted at the same time, each would leave it for the other.
        tx.change.add(statements.LINK_IS_USED, run.instance, link=run.prompt)
    return True
