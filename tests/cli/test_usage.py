import json

import pytest
import trio

import spectre
from spectre.testing import Cut, ScriptedProvider


@pytest.fixture(autouse=True)
def ledger(store):
    reply = ["Hello", spectre.Usage(input_tokens=10, output_tokens=5)]
    priced = spectre.Model("priced", prices=spectre.Prices(input=1, output=2))
    provider = ScriptedProvider(reply, reply, Cut(), models=[priced, "unpriced"])

    async def run():
        async with spectre.open_runtime(providers=[provider], store=store) as runtime:
            ada, bob = runtime.instance("ada"), runtime.instance("bob")
            await ada.set_allowance(spectre.Allowance(cost=1, per="month"))
            await ada.generate("Hi", model="test/priced", max_output_tokens=100)
            await bob.generate("Hi", model="test/unpriced")
            with pytest.raises(spectre.SpectreError):
                await bob.generate("Hi", model="test/priced", max_output_tokens=100)

    trio.run(run)


def test_the_whole_store_is_summed_and_unpriced_attempts_are_noted(cli):
    ended = cli("usage")
    spent, held, remaining = ended.rows
    assert (ended.code, spent) == (0, ["spent", "30", "$0.00002"])
    assert int(held[1]) > 100
    assert remaining == ["remaining", "no limit", "no limit"]
    assert ended.err == [
        "The whole store, all time.",
        "spectre: the cost spent leaves out 1 attempt with no price",
    ]


def test_a_key_is_shown_for_the_period_of_its_allowance_unless_another_is_named(cli):
    assert json.loads(cli("usage", "--key", "ada", "--json").out) == {
        "key": "ada",
        "per": "month",
        "spent": {"cost": "0.00002", "total_tokens": 15},
        "held": {"cost": "0", "total_tokens": 0},
        "remaining": {"cost": "0.99998", "total_tokens": None},
        "unpriced_attempts": 0,
    }
    assert cli("usage", "--key", "ada", "--per", "day").err == ['Key "ada", today (UTC).']


def test_a_terminal_gets_aligned_columns(on_terminal):
    assert on_terminal("usage", "--key", "ada").out.splitlines() == [
        "           TOKENS    COST",
        "spent      15        $0.00002",
        "held       0         $0",
        "remaining  no limit  $0.99998",
    ]
