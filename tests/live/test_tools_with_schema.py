"""A turn that has both tools and `output_schema` calls its tool, and then answers in JSON."""

import json
import re
from pathlib import Path

import pytest

import spectre

HERE = Path(__file__).resolve().parent
STATUS = {"type": "object", "properties": {"status": {"type": "string"}}, "required": ["status"]}


@pytest.fixture(scope="module")
def ollama_with_tools(ollama):
    """Its model `orders` is like `tool_model`, but the examples show it answers in JSON."""
    template = re.sub(r"It was (.+)\.", r'{"status": "\1"}', (HERE / "tools.gotmpl").read_text())
    ollama.define("orders", **{"from": "smollm2", "template": template})
    return ollama


@pytest.fixture(scope="module")
def llamacpp_with_tools(run_llamacpp):
    with run_llamacpp("smollm2", "--jinja", "--chat-template-file", HERE / "tools.jinja") as server:
        yield server


@pytest.mark.parametrize(
    ("server", "api"),
    [
        ("ollama_with_tools", "ollama"),
        ("ollama_with_tools", "openai-chat"),
        ("ollama_with_tools", "openai-responses"),
        ("llamacpp_with_tools", "openai-chat"),
    ],
    indirect=["server"],
)
async def test_tool_runs_and_its_result_is_in_the_checked_answer(server, api):
    orders = []

    def look_up(order: int) -> str:
        """Say where an order is."""
        orders.append(order)
        return "shipped to Lisbon"

    async with spectre.open_runtime(providers=[server.provider(api)], tools=[look_up]) as runtime:
        result = await runtime.instance().generate(
            "Where is order 7?",
            model="live/orders",
            system="You are a helpful assistant.",
            tools=[look_up],
            output_schema=STATUS,
            temperature=0,
            max_output_tokens=60,
        )
    assert orders == [7]
    assert "Lisbon" in json.loads(result.text)["status"]
