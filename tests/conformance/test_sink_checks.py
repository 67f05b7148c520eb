import contextlib

import attrs
import pytest
import trio

from spectre import SpectreError
from spectre_conformance import SinkSubject, run
from spectre_conformance._checks import SINK_CHECKS


def conflict():
    return SpectreError("receipt_conflict", "the id is taken")


class Bare:
    def __init__(self, kept):
        self.kept = kept

    async def append(self, receipt):
        if self.kept.setdefault(receipt.id, receipt) != receipt:
            raise conflict()

    async def lookup(self, receipt_id):
        return self.kept.get(receipt_id)


class Sound(Bare):
    async def put_payload(self, digest, payload):
        self.kept[digest] = payload

    async def get_payload(self, digest):
        return self.kept.get(digest)


class RoundsTheTime(Sound):
    async def append(self, receipt):
        await super().append(attrs.evolve(receipt, time=receipt.time.replace(microsecond=0)))


class RaisesForUnknown(Sound):
    async def lookup(self, receipt_id):
        return self.kept[receipt_id]


class ReturnsFalse(Sound):
    async def append(self, receipt):
        return False


class RefusesRepeats(Sound):
    async def append(self, receipt):
        if receipt.id in self.kept:
            raise conflict()
        await super().append(receipt)


class IgnoresConflicts(Sound):
    async def append(self, receipt):
        self.kept.setdefault(receipt.id, receipt)


class OverwritesThenRaises(Sound):
    async def append(self, receipt):
        before, self.kept[receipt.id] = self.kept.get(receipt.id, receipt), receipt
        if before != receipt:
            raise conflict()


class LooksThenWrites(Sound):
    async def append(self, receipt):
        if self.kept.get(receipt.id, receipt) != receipt:
            raise conflict()
        await trio.lowlevel.checkpoint()
        self.kept[receipt.id] = receipt


class CutsPayloads(Sound):
    async def put_payload(self, digest, payload):
        self.kept[digest] = payload[:65_535]


class CannotGetPayloads(Bare):
    put_payload = Sound.put_payload


class Forgets(Sound):
    def __init__(self, kept):
        super().__init__({})


PROOFS = [
    ("lookup", "the time datetime", RoundsTheTime),
    ("lookup", "KeyError", RaisesForUnknown),
    ("lookup", "False from append()", ReturnsFalse),
    ("idempotent-append", "on a repeat", RefusesRepeats),
    ("conflict", "no error for a receipt with the same id", IgnoresConflicts),
    ("conflict", "the epoch 9 in place of 2", OverwritesThenRaises),
    ("conflict", "4 of 4 rivals", LooksThenWrites),
    ("payloads", "the payload of 300,000 bytes", CutsPayloads),
    ("payloads", "put_payload() without its counterpart", CannotGetPayloads),
    ("durability", "in a second sink", Forgets),
]


def subject(kind, **options):
    kept = {}
    return SinkSubject(lambda folder: kind(kept), **options)


def not_passed(report):
    return {o.check: o.status for o in report.outcomes if o.status != "passed"}


@pytest.mark.parametrize(("check", "finding", "broken"), PROOFS)
def test_a_broken_sink_is_told_what_it_did(check, finding, broken):
    (outcome,) = run(subject(broken), check).outcomes
    assert outcome.status == "failed"
    assert finding in outcome.detail.splitlines()[1]


def test_every_check_has_a_proof():
    assert {check for check, *_ in PROOFS} == set(SINK_CHECKS)


def test_a_sound_sink_passes_again_on_storage_that_is_not_empty():
    sound = subject(Sound)
    assert not_passed(run(sound)) == not_passed(run(sound)) == {}


def test_what_a_sink_does_not_offer_is_skipped():
    report = run(subject(Bare, durable=False))
    assert not_passed(report) == {"payloads": "skipped", "durability": "skipped"}


def test_a_sink_may_come_from_a_context_manager_and_its_folder_is_removed():
    closed = []

    @contextlib.asynccontextmanager
    async def connect(folder):
        yield Sound({})
        closed.append(folder)

    assert not_passed(run(SinkSubject(connect), "lookup")) == {}
    assert [folder.exists() for folder in closed] == [False]
