"""What the database, the provider and the followers each saw, and whether it adds up.

Triggers in the database note every write and who made it, so a worker's word counts for nothing.
"""

from collections import Counter, defaultdict

import attrs

from tests.support.postgres import query

_LIVE = ("pending", "dispatched", "answered")
TRIGGERS = """
CREATE TABLE public.writes (number bigserial, uid text, writer text, what text);
CREATE TABLE public.sums (scope text, cost bigint);
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.writes (uid, writer, what) VALUES (
        NEW.uid, current_setting('application_name'),
        COALESCE(TG_ARGV[0], to_jsonb(NEW) ->> 'phase', TG_TABLE_NAME));
    RETURN NULL; END $$;
CREATE FUNCTION public.note_sum() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.sums VALUES (NEW.scope, NEW.spent_cost + NEW.held_cost);
    RETURN NULL; END $$;
SET search_path = spectre, public;
CREATE TRIGGER claim AFTER INSERT OR UPDATE OF fence ON runs
    FOR EACH ROW EXECUTE FUNCTION note('claim');
CREATE TRIGGER move AFTER UPDATE OF phase ON runs FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER own AFTER UPDATE OF owner ON runs FOR EACH ROW EXECUTE FUNCTION note('owner');
CREATE TRIGGER note AFTER INSERT ON chunks FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER note AFTER INSERT OR UPDATE ON epochs FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER note AFTER INSERT OR UPDATE ON attempts FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER note AFTER INSERT OR UPDATE ON balances
    FOR EACH ROW WHEN (NEW.period = '') EXECUTE FUNCTION note_sum();
"""
_OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "ambiguous")


@attrs.define
class Write:
    """`what` is `claim` for an admission or an adoption, a Run's new phase, or a table."""

    writer: str
    what: str


@attrs.define
class Generation:
    """A request that the provider got. `turn` counts the steers in its prompt."""

    turn: int
    text: str


@attrs.define
class Reading:
    """One follower, across all of its reconnections."""

    texts: dict[int, str] = attrs.Factory(dict)
    outcome: str | None = None


@attrs.define
class Story:
    """One Run. `phase` is `None` if the store does not have it."""

    acknowledged: bool = False
    generations: list[Generation] = attrs.Factory(list)
    readings: list[Reading] = attrs.Factory(list)
    phase: str | None = None
    sent: int = 0
    texts: dict[int, str] = attrs.Factory(dict)
    writes: list[Write] = attrs.Factory(list)

    @property
    def adopted(self):
        return sum(write.what == "claim" for write in self.writes) > 1


@attrs.define
class Account:
    """In nano-dollars, spent and held together. `peak` is the most that it ever was."""

    allowance: int | None
    peak: int
    balance: int
    ledger: int


@attrs.define
class History:
    stories: dict[str, Story] = attrs.Factory(lambda: defaultdict(Story))
    accounts: dict[str, Account] = attrs.Factory(dict)

    def read_store(self, url):
        def of_runs(columns, rest=""):
            for run_id, *row in query(
                url, f"SELECT r.run_id, {columns} FROM spectre.runs r {rest}"
            ):
                yield self.stories[run_id], *row

        for story, phase in of_runs("phase"):
            story.phase = phase
        for story, dispatch in of_runs("dispatch", "JOIN spectre.attempts USING (uid)"):
            story.sent += dispatch != "not_sent"
        for story, epoch, text in of_runs("e.epoch, text", "JOIN spectre.epochs e USING (uid)"):
            story.texts[epoch] = (text or b"").decode()
        for story, *write in of_runs("writer, what", "JOIN writes USING (uid) ORDER BY number"):
            story.writes.append(Write(*write))
        for scope, *figures in query(
            url,
            """SELECT scope, (SELECT cost FROM spectre.allowances WHERE scope = b.scope),
                (SELECT max(cost) FROM sums WHERE scope = b.scope), spent_cost + held_cost,
                (SELECT sum(cost) FROM spectre.attempts
                    WHERE b.scope IN ('store', 'key:' || instance))
            FROM spectre.balances b WHERE period = ''""",
        ):
            self.accounts[scope] = Account(*figures)

    def breaches(self):
        """Each is the promise that was broken, and the Run or the account that shows it."""
        return [
            (promise.__name__, name)
            for subjects, promises in (
                (self.stories, (one_outcome, one_dispatch, no_fenced_write, true_text)),
                (self.accounts, (within_allowance,)),
            )
            for name, subject in subjects.items()
            for promise in promises
            if not promise(subject)
        ]


def one_outcome(story):
    if story.phase is None:
        return not story.acknowledged
    phases = [write.what for write in story.writes if write.what in _LIVE + _OUTCOMES]
    endings = [phase for phase in phases if phase in _OUTCOMES]
    told = {reading.outcome for reading in story.readings}
    return endings == phases[-1:] == [story.phase] and told <= {story.phase}


def one_dispatch(story):
    """This provider refuses nothing, so only a steer is a reason to ask it again."""
    turns = Counter(generation.turn for generation in story.generations)
    return max(turns.values(), default=1) == 1 and turns.total() <= story.sent


def no_fenced_write(story):
    holder = None
    for write in story.writes:
        if write.what == "claim":
            holder = write.writer
        elif write.writer != holder:
            return False
    return True


def true_text(story):
    """A follower beside an owner that then died may have seen more than was checkpointed."""
    said = [generation.text for generation in story.generations]

    def was_said(text):
        return not text or any(whole.startswith(text) for whole in said)

    if story.phase == "completed" and story.texts[max(story.texts)] not in said:
        return False
    for reading in story.readings:
        if list(reading.texts) != sorted(story.texts)[-len(reading.texts) :]:
            return False
        for epoch, seen in reading.texts.items():
            ahead = story.adopted and seen.startswith(story.texts[epoch]) and was_said(seen)
            if seen != story.texts[epoch] and not ahead:
                return False
    return all(map(was_said, story.texts.values()))


def within_allowance(account):
    fits = account.allowance is None or account.peak <= account.allowance
    return fits and account.balance == account.ledger
