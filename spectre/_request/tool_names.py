"""Names under which tools are sent, where a provider would refuse their own.

An MCP tool's name may have a dot or a slash, and a model may invent any name at all, which then
stays in the history.
"""

import hashlib
import re
from collections.abc import Collection, Mapping

import attrs
import msgspec

from spectre._values.messages import Message, Role, ToolCall
from spectre._values.provider_events import ProviderCompleted, ProviderFailed
from spectre._values.request import Request

# What every provider takes.
_is_portable = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch
_FORBIDDEN = re.compile(r"[^A-Za-z0-9_-]|\A(?=[0-9-])")


def with_portable_names(request: Request) -> tuple[Request, dict[str, str]]:
    """The request to send, and the declared name of each tool that is sent under another."""
    declared = [tool.name for tool in request.tools]
    called = [
        part.name
        for message in request.messages
        if message.role is Role.ASSISTANT
        for part in message.content
        if isinstance(part, ToolCall)
    ]
    if all(map(_is_portable, {*declared, *called})):
        return request, {}
    taken, aliases = set(declared), dict[str, str]()
    for name in (*declared, *called):
        if name not in aliases and not _is_portable(name):
            aliases[name] = _alias(name, taken)
            taken.add(aliases[name])
    choice = request.tool_choice
    renamed = attrs.evolve(
        request,
        tools=tuple(
            attrs.evolve(one, name=aliases.get(one.name, one.name)) for one in request.tools
        ),
        tool_choice=choice and aliases.get(choice, choice),
        messages=tuple(_renamed(message, aliases) for message in request.messages),
    )
    return renamed, {aliases[name]: name for name in declared if name in aliases}


def with_own_names(
    last: ProviderCompleted | ProviderFailed, own_names: Mapping[str, str]
) -> ProviderCompleted | ProviderFailed:
    """A reply's last event, in which each call has the name that its tool was declared with."""
    answer = last.answer if isinstance(last, ProviderFailed) else last
    if answer is None or not own_names:
        return last
    calls = (attrs.evolve(one, name=own_names.get(one.name, one.name)) for one in answer.tool_calls)
    answer = msgspec.structs.replace(answer, tool_calls=tuple(calls))
    if isinstance(last, ProviderFailed):
        return msgspec.structs.replace(last, answer=answer)
    return answer


def _alias(name: str, taken: Collection[str]) -> str:
    alias = plain = _FORBIDDEN.sub("_", name)
    while alias in taken or not _is_portable(alias):
        digest = hashlib.sha256(ascii((name, alias)).encode()).hexdigest()
        alias = f"{plain[:55]}_{digest[:8]}"
    return alias


def _renamed(message: Message, aliases: Mapping[str, str]) -> Message:
    parts = [
        attrs.evolve(part, name=aliases[part.name])
        if isinstance(part, ToolCall) and part.name in aliases
        else part
        for part in message.content
    ]
    return attrs.evolve(message, content=parts)
