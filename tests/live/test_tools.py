"""A real model asks for a tool, is given its result, and answers."""

import pytest

import spectre
from tests.live.server import PATHS


@pytest.mark.parametrize("api", PATHS)
async def test_turn_of_two_steps_runs_its_tool_once_and_bills_both(ollama, tool_model, api):
    orders = []

    def look_up(order: int) -> str:
        """Say where an order is."""
        orders.append(order)
        return "shipped to Lisbon"

    async with spectre.open_runtime(providers=[ollama.provider(api)], tools=[look_up]) as runtime:
        result = await runtime.instance().generate(
            "Where is order 7?",
            model=f"live/{tool_model}",
            tools=[look_up],
            temperature=0,
            max_output_tokens=40,
        )
    assert orders == [7]
    assert "Lisbon" in result.text
    assert [turn.role for turn in result.messages] == ["assistant", "tool", "assistant"]
    first, second = result.attempts
    assert (first.step, second.step, result.usage.quality) == (1, 2, "provider")
    assert second.usage.input_tokens > first.usage.input_tokens
    assert result.usage.total_tokens == first.usage.total_tokens + second.usage.total_tokens
