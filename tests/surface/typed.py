"""What a type checker must infer in a user's program. It is checked, and never run."""

from dataclasses import dataclass
from typing import TypedDict, assert_type

import openai

import spectre
import spectre.aio
import spectre.sync
from spectre.compat import openai_client


@dataclass
class Invoice:
    total: float


class Row(TypedDict):
    name: str


async def on_a_loop(on_trio: spectre.Instance, on_asyncio: spectre.aio.Instance) -> None:
    for user in (on_trio, on_asyncio):
        result = await user.generate("Hi", model="lab/m", output_schema=Invoice, repairs=1)
        assert_type(result.parse(Invoice), Invoice)
        assert_type(result.parse(Row)["name"], str)
        assert_type(openai_client(user, route="chat"), openai.AsyncOpenAI)


def blocking(user: spectre.sync.Instance) -> None:
    assert_type(user.generate("Hi", model="lab/m", output_schema=Row).parse(Row), Row)
    assert_type(openai_client(user), openai.OpenAI)
