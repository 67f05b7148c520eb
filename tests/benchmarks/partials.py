"""What `partials()` costs as a reply grows: `python -m tests.benchmarks.partials`."""

import itertools
import json
import statistics
import time

import jiter

from spectre._api.partials import Partials
from spectre._values.events import ContentClass, Delta

ROUNDS, BYTES_PER_TOKEN = 5, 4


def reply(size):
    row = {"id": 12345, "name": "A box of tea", "price": 2.5, "tags": ["dry", "green"]}
    return json.dumps({"rows": [row] * (size // (len(json.dumps(row)) + 2))})


def tokens(text):
    return [text[at : at + BYTES_PER_TOKEN] for at in range(0, len(text), BYTES_PER_TOKEN)]


def ours(text):
    place = {"run_id": "r", "epoch": 1, "sequence": 1, "content_class": ContentClass.PROVISIONAL}
    deltas, partials = [Delta(**place, text=token) for token in tokens(text)], Partials()
    began = time.process_time()
    values = sum(partials.after(delta) is not None for delta in deltas)
    return time.process_time() - began, values


def at_every_token(text):
    began = time.process_time()
    for so_far in itertools.accumulate(map(str.encode, tokens(text))):
        jiter.from_json(so_far, partial_mode="trailing-strings")
    return time.process_time() - began


if __name__ == "__main__":
    small, large = reply(100_000), reply(1_000_000)
    rounds = [(ours(small), ours(large)) for _ in range(ROUNDS)]
    for name, each in zip(("100 kB", "1 MB"), zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(seconds for seconds, _ in each)
        print(f"{name}: {seconds * 1000:.0f} ms of CPU for {each[0][1]} values")
    growth = statistics.median(big[0] / little[0] for little, big in rounds)
    print(f"ten times the reply costs {growth:.1f} times as much")
    saving = at_every_token(small) / statistics.median(little[0] for little, _ in rounds)
    print(f"at 100 kB, parsing at every token costs {saving:.0f} times as much")
