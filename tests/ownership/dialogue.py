"""What a conversation should hold, worked out from what was sent and the order of the commits.

The state machine and the fault trial both fill a `Dialogue` and ask it for its breaches. None of
Spectre's own reading code is used for what is expected. The order of the turns comes from the
commits, edits are replayed from what the users asked for, and each turn's messages are put together
from its raw rows. Messages are compared as lines, each of which is a role and a text.
"""

import itertools
import json
import math

import attrs

import spectre

OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "ambiguous")
_UNDER_WAY = ("dispatched", "tools", "waiting", "answered", "completed")
_REFUSALS = {"conversation_busy", "turn_replaced", "run_not_found", "budget_exhausted"}
_CUT_OFF, _NOT_RUN = ("result", "was cut off"), ("result", "was not run, because")


def call_line(name, arguments):
    return "call", f"{name} {json.dumps(arguments, sort_keys=True)}"


def result_line(text):
    """Only the gist is compared of the results that Spectre makes up."""
    return next((line for line in (_CUT_OFF, _NOT_RUN) if line[1] in text), ("result", text))


def lines_of(messages):
    lines = []
    for message in messages:
        for part in message.content:
            if isinstance(part, spectre.ToolCall):
                lines.append(call_line(part.name, dict(part.arguments)))
            elif isinstance(part, spectre.ToolResult):
                lines.append(result_line(part.content[0].text))
            elif isinstance(part, spectre.Text):
                lines.append((str(message.role), part.text))
    return lines


def _lines_in(entries):
    """A step's results follow it in the order of its calls, and every call has one."""
    lines, places = [], {}
    for kind, body in entries:
        if kind in ("step", "said"):
            role, parts = body["message"]["role"], body["message"]["content"]
            calls = [part for part in parts if part["kind"] == "tool_call"]
            lines += [(role, part["text"]) for part in parts if part["kind"] == "text"]
            lines += [call_line(call["name"], call["arguments"]) for call in calls]
            places |= {call["id"]: place for place, call in enumerate(calls, len(lines))}
            lines += [_NOT_RUN] * len(calls)
        elif kind == "started":
            lines[places[body["call_id"]]] = _CUT_OFF
        elif kind == "returned":
            result = body["result"]
            lines[places[result["call_id"]]] = result_line(result["content"][0]["text"])
    return lines


@attrs.define
class Write:
    """`what` is `claim` for an admission or an adoption, `cancel`, a new phase, or a table.

    `number` is its place among the writes to all Runs, and `commit` names its transaction.
    """

    writer: str
    what: str
    step: int | None = None
    number: int = 0
    commit: str | None = None

    def is_by(self, other):
        """Whether it came before the other, or together with it."""
        return self.number < other.number or self.commit == other.commit


_NEVER = Write("", "", number=math.inf, commit="never")


@attrs.define(eq=False)
class Sent:
    """One message. `verdicts` has the answer to each try, and `steers` those that were taken.

    It was on its way from the write numbered `since` to that numbered `until`. `prompts` are the
    provider's requests for it. The fields from `writes` on are from the store.
    """

    run_id: str
    text: str
    if_busy: str = "queue"
    replacing: str | None = None
    since: float = 0
    until: float = math.inf
    may_be_cancelled: bool = False
    verdicts: list[str] = attrs.Factory(list)
    steers: list[str] = attrs.Factory(list)
    prompts: list[list] = attrs.Factory(list)
    writes: list[Write] = attrs.Factory(list)
    number: int | None = None
    standing: str | None = None
    entries: list[tuple[str, dict]] = attrs.Factory(list)
    answer: str = ""
    reason: str = ""

    def first(self, *whats):
        return next((write for write in self.writes if write.what in whats), _NEVER)

    @property
    def admission(self):
        return self.writes[0]

    @property
    def ending(self):
        return self.first(*OUTCOMES)

    @property
    def stop(self):
        return self.first("cancel", *OUTCOMES)

    @property
    def lines(self):
        """A turn that ended between two steps has no text beyond those steps."""
        phases = [write.what for write in self.writes if write.what in (*_UNDER_WAY, "pending")]
        is_between_steps = phases[-1:] in (["tools"], ["waiting"])
        last = [("assistant", self.answer)] if self.answer and not is_between_steps else []
        return [("user", self.text), *_lines_in(self.entries), *last]


@attrs.define
class Listed:
    """A turn as `turns()` gave it."""

    run_id: str
    state: str
    in_history: bool
    lines: list = attrs.field(converter=lambda lines: [tuple(line) for line in lines])
    cursor: str = ""

    @classmethod
    def of(cls, turn):
        """A cancel shows in a state before the ending is stored, and only the ending counts."""
        state = str(turn.state) if turn.status.result or turn.status.error else "unfinished"
        return cls(turn.run_id, state, turn.in_history, lines_of(turn.messages), turn.cursor)


@attrs.define(eq=False)
class Shown:
    """A turn on a page. `text` is that of the newest step, whose epoch and number are `place`."""

    prompt: str
    outcome: str | None = None
    text: str = ""
    results: list = attrs.Factory(list)
    place: tuple | None = None

    @classmethod
    def of(cls, turn):
        text = turn.lines[-1][1] if turn.lines[-1][0] == "assistant" else ""
        results = [line for line in turn.lines if line[0] == "result"]
        return cls(turn.lines[0][1], turn.state, text, results)

    def agrees_with(self, turn):
        """A follower beside an owner that then died may have seen more than was checkpointed."""
        stored = Shown.of(turn)
        mine, its = (sorted(one.results) for one in (self, stored))
        real = [[line for line in one if line not in (_CUT_OFF, _NOT_RUN)] for one in (mine, its)]
        return (
            (self.prompt, self.outcome, real[0]) == (stored.prompt, stored.outcome, real[1])
            and self.text.startswith(stored.text)
            and (self.outcome != "completed" or self.text == stored.text)
        )


def heard(event):
    """What a `Page` needs of an event, as JSON can carry it."""
    text = event.text if event.kind == "delta" else ""
    if event.kind == "turn_added":
        text = event.prompt[0].text
    elif event.kind == "tool_returned":
        text = event.result.content[0].text
    place = [event.epoch, event.step]
    fields = {"kind": str(event.kind), "run_id": event.run_id, "text": text, "place": place}
    return {**fields, "replaces": getattr(event, "replaces", ()), "cursor": event.cursor}


@attrs.define
class Page:
    """One follower of a conversation, across all of its reconnections.

    `known` has every turn that it was told of, and `faults` the events that were out of place.
    """

    turns: dict[str, Shown] = attrs.Factory(dict)
    known: dict[str, Shown] = attrs.Factory(dict)
    cursor: str | None = None
    reading: Shown | None = None
    faults: list = attrs.Factory(list)

    def load(self, listing):
        """Begin with the turns that have ended, as a page does that was just loaded."""
        for turn in listing:
            if turn.state == "unfinished":
                break
            self.turns[turn.run_id] = self.known[turn.run_id] = Shown.of(turn)
            self.cursor = turn.cursor

    def hear(self, kind, run_id, text, place, replaces, cursor):
        self.cursor, turn = cursor, self.known.get(run_id)
        if kind == "turn_added" and (turn is None or run_id in replaces):
            self.reading = None if self.reading is turn else self.reading
            for replaced in replaces:
                self.turns.pop(replaced, None)
            self.turns[run_id] = self.known[run_id] = Shown(text)
        elif (
            kind == "turn_added" or turn is None or turn.outcome or self.reading not in (None, turn)
        ):
            self.faults.append((kind, run_id, cursor))
        elif kind == "result" or kind in OUTCOMES:
            turn.outcome, self.reading = "completed" if kind == "result" else kind, None
        else:
            self.reading = turn
            if kind == "delta":
                turn.text, turn.place = (turn.text if turn.place == place else "") + text, place
            elif kind == "tool_returned":
                turn.results.append(result_line(text))

    def agrees_with(self, listing):
        return (
            not self.faults
            and list(self.turns) == [turn.run_id for turn in listing]
            and all(self.turns[turn.run_id].agrees_with(turn) for turn in listing)
        )


@attrs.define
class Dialogue:
    """`listing` and `messages` are what Spectre says of it, and `pages` what its followers saw."""

    sent: dict[str, Sent] = attrs.Factory(dict)
    listing: list[Listed] = attrs.Factory(list)
    messages: list = attrs.Factory(list)
    pages: list[Page] = attrs.Factory(list)

    def read_rows(self, query, name):
        """`query` runs SQL on the store's own tables."""

        def of_turns(columns, rest=""):
            turns = f"runs r JOIN turns t USING (uid) {rest}"
            sql = f"SELECT run_id, {columns} FROM {turns} WHERE r.conversation = '{name}'"
            return [(self.sent[run_id], *row) for run_id, *row in query(sql)]

        for turn, number, standing in of_turns("t.number, standing"):
            turn.number, turn.standing, turn.entries = number, standing, []
        entries = of_turns("position, kind, body", "JOIN entries USING (uid)")
        for turn, _, kind, body in sorted(entries, key=lambda row: row[1]):
            turn.entries.append((kind, json.loads(body)))
        for turn, ending, text in of_turns("ending, text", "JOIN epochs USING (uid, epoch)"):
            ending = json.loads(ending or b"{}")
            turn.answer = (ending.get("result") or {"text": (text or b"").decode()})["text"]
            turn.reason = (ending.get("error") or {"message": ""})["message"]

    @property
    def accepted(self):
        turns = [turn for turn in self.sent.values() if turn.writes]
        return sorted(turns, key=lambda turn: turn.admission.number)

    def replay(self):
        """Each accepted message, with the turns that stay before it and those that it replaces."""
        return self._play()[0]

    def _play(self):
        accepted, admissions, current, order = self.accepted, [], [], []
        taken_by, left_out = {}, set()
        admitting = {turn.admission.commit for turn in accepted}
        moves = [(turn.admission.number, False, turn) for turn in accepted]
        moves += [(turn.ending.number, True, turn) for turn in accepted if turn.ending.what]
        for _, is_ending, turn in sorted(moves, key=lambda move: move[:2]):
            if not is_ending:
                ids = [one.run_id for one in current]
                cut = ids.index(turn.replacing) if turn.replacing in ids else len(ids)
                admissions.append((turn, current[:cut], current[cut:]))
                taken_by |= dict.fromkeys(current[cut:], turn)
                current, order = [*current[:cut], turn], [*order, turn]
                continue
            if not self.is_in_history(turn):
                left_out.add(turn)
            is_any_stopping = any(
                one.stop.is_by(turn.ending) and not one.ending.is_by(turn.ending) for one in order
            )
            may_undo = turn in left_out or turn.ending.what == "cancelled"
            if not may_undo or is_any_stopping or turn.ending.commit in admitting:
                continue
            futile = [*itertools.takewhile(left_out.__contains__, reversed(order))]
            failed = {edit for edit in taken_by.values() if edit in futile}
            back = [one for one in order if one not in failed and taken_by.get(one) in failed]
            if not left_out.issuperset(back):
                current, order = current + back, [one for one in order if one not in back] + back
                taken_by = {one: edit for one, edit in taken_by.items() if one not in back}
        return admissions, current, order

    @property
    def current(self):
        return self._play()[1]

    @property
    def order(self):
        """All the turns, replaced ones too, each in the place where it was last put."""
        return self._play()[2]

    def before(self, turn):
        return self.accepted[: self.accepted.index(turn)]

    def is_in_history(self, turn):
        if turn.ending.what == "failed":
            return bool(turn.answer) or any(kind == "step" for kind, _ in turn.entries)
        was_stopped = turn.ending.what in ("cancelled", "interrupted")
        if not was_stopped or turn.prompts or "newer message" in turn.reason:
            return True
        if turn.ending.what == "interrupted" and turn.first("dispatched") is _NEVER:
            return False
        if any(not earlier.ending.is_by(turn.stop) for earlier in self.before(turn)):
            return False
        # Its turn had come and nothing arrived, so it may or may not have been on its way.
        return turn.standing != "left_out"

    def history(self, turns):
        return [line for turn in turns if self.is_in_history(turn) for line in turn.lines]

    def breaches(self, *, at_the_end=True):
        """Each is the promise that was broken, and the message or the page that shows it."""
        promises = (one_turn_at_a_time, once_and_in_order, true_prompts, true_history)
        promises += (true_refusals, cancels_as_asked, *[pages_agree] * at_the_end)
        return [(promise.__name__, name) for promise in promises for name in promise(self)]


# Each promise gives the names of those that break it.


def one_turn_at_a_time(dialogue):
    for turn in dialogue.accepted:
        start = turn.first(*_UNDER_WAY)
        if any(earlier.ending.number > start.number for earlier in dialogue.before(turn)):
            yield turn.run_id


def once_and_in_order(dialogue):
    """A try that got no answer may land at any time, even after a later one was refused."""
    places = {turn.run_id: place for place, turn in enumerate(dialogue.order)}
    numbers = sorted(turn.number for turn in dialogue.sent.values() if turn.number is not None)
    for run_id, message in dialogue.sent.items():
        was_refused = message.verdicts and set(message.verdicts) <= _REFUSALS
        is_lost = "done" in message.verdicts and run_id not in places
        place = None if message.number is None else numbers.index(message.number)
        said = [text for role, text in message.lines[1:] if role == "user"]
        if place != places.get(run_id) or is_lost or (was_refused and message.writes):
            yield run_id
        elif len(said) > len(set(said)) or not set(message.steers) <= set(said):
            yield f"a steer of {run_id}"
    if [turn.run_id for turn in dialogue.listing] != [turn.run_id for turn in dialogue.current]:
        yield "turns()"


def true_prompts(dialogue):
    """A request has the history, and then as much of its own turn as there was by then."""
    for turn, kept, _ in dialogue.replay():
        history = dialogue.history(kept) if turn.prompts else []
        whole = [*history, *turn.lines]
        are_true = all(
            len(prompt) > len(history) and prompt == whole[: len(prompt)] for prompt in turn.prompts
        )
        if not are_true or (turn.ending.what == "completed" and whole[:-1] not in turn.prompts):
            yield turn.run_id
    yield from (one.run_id for one in dialogue.sent.values() if one.prompts and not one.writes)


def true_history(dialogue):
    for listed in dialogue.listing:
        turn = dialogue.sent[listed.run_id]
        due = ("unfinished", True, turn.lines[:1])
        if turn.ending is not _NEVER:
            due = (turn.ending.what, dialogue.is_in_history(turn), turn.lines)
        if (listed.state, listed.in_history, listed.lines) != due:
            yield turn.run_id
    current = dialogue.current
    ended = next((n for n, turn in enumerate(current) if turn.ending is _NEVER), len(current))
    if dialogue.messages != dialogue.history(current[:ended]):
        yield "messages()"


def true_refusals(dialogue):
    """An edit needs a turn that still stands, and `reject` needs all that stay to have stopped."""
    replaced_at = {}
    for turn, kept, replaced in dialogue.replay():
        replaced_at = {one.run_id: turn.admission.number for one in replaced} | replaced_at
        is_busy = any(not one.stop.is_by(turn.admission) for one in kept)
        if (turn.replacing and not replaced) or (turn.if_busy == "reject" and is_busy):
            yield turn.run_id
    for message in dialogue.sent.values():
        target = dialogue.sent.get(message.replacing)
        causes = {
            "conversation_busy": message.if_busy == "reject"
            and any(
                turn.admission.number <= message.until and turn.stop.number > message.since
                for turn in dialogue.accepted
            ),
            "turn_replaced": replaced_at.get(message.replacing, math.nan) <= message.until,
            "run_not_found": target and target.first("claim").number > message.since,
        }
        if not all(causes.get(verdict, True) for verdict in message.verdicts):
            yield message.run_id


def cancels_as_asked(dialogue):
    """A new message cancels those that it replaces, and at most the one turn that is live."""
    causes = {}
    for turn, kept, replaced in dialogue.replay():
        now, has_stopped = turn.admission, True
        for one in replaced:
            causes.setdefault(one, "was replaced")
            has_stopped &= one.stop.is_by(now) or one.first("answered").is_by(now)
        going = [one for one in kept if one.stop.commit == now.commit or not one.stop.is_by(now)]
        for live in going[:1]:
            asks = any(kind in ("asked", "questioned") for kind, _ in live.entries)
            if live.stop.commit == now.commit and (turn.if_busy == "cancel" or asks):
                causes[live] = "newer message"
            # One that has its whole answer can no longer be cancelled, and was the live one.
            was_too_late = any(
                one.first("answered").is_by(now) and one.ending.number > turn.since for one in kept
            )
            if (turn.if_busy == "cancel" and not was_too_late) or _waited_throughout(live, turn):
                has_stopped &= live.stop.is_by(now)
        if not has_stopped:
            yield turn.run_id
    for turn in dialogue.accepted:
        named = [cause for cause in ("was replaced", "newer message") if cause in turn.reason]
        is_due = named == [causes.get(turn)] if named else turn.may_be_cancelled
        if turn.ending.what == "cancelled" and not is_due:
            yield turn.run_id


def _waited_throughout(turn, message):
    moves = [
        write
        for write in turn.writes
        if write.what in (*_UNDER_WAY, "pending") and write.number < message.admission.number
    ]
    return bool(moves) and moves[-1].what == "waiting" and moves[-1].number <= message.since


def pages_agree(dialogue):
    for number, page in enumerate(dialogue.pages):
        if not page.agrees_with(dialogue.listing):
            yield f"page {number}"
