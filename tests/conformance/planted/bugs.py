"""Mistakes that authors of adapters make, each as an edit to the source of a sound adapter."""

import asyncio
import hmac
import importlib.util
import sys
import time
import types
import uuid
from pathlib import Path

import attrs

from tests.conformance.planted import on_httpx, on_kit


@attrs.frozen
class Bug:
    """`check` is the one that must fail, or `None` for a bug that the suite is known to miss.

    `edits` alternate between a piece of the source and what takes its place.
    """

    name: str
    check: str | None
    module: types.ModuleType
    edits: tuple[str, ...]

    def adapter(self):
        return edited(self.module, *self.edits)


def edited(module, *edits):
    """The module's adapter, from its source with these edits."""
    source = Path(module.__file__).read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    spec = importlib.util.spec_from_file_location("edited", "edited.py")
    copy = sys.modules["edited"] = importlib.util.module_from_spec(spec)
    vars(copy).update(asyncio=asyncio, hmac=hmac, time=time, uuid=uuid)
    exec(compile(source, "edited.py", "exec"), vars(copy))
    return copy.Zenith


BUGS = []


def kit(name, check, *edits):
    BUGS.append(Bug(f"kit: {name}", check, on_kit, edits))


def raw(name, check, *edits):
    BUGS.append(Bug(f"httpx: {name}", check, on_httpx, edits))


# fmt: off

# The request.
kit("posts an empty body", "messages", "body=body,", "body={},")
kit("sends only the last message", "messages", '"turns": turns', '"turns": turns[-1:]')
kit("sends every turn as the user's", "messages", "turn.role.value", '"user"')
kit("sends only a message's first part", "messages", "enumerate(parts)", "enumerate(parts[:1])")
kit("strips the prompt", "messages", '"text": part.text', '"text": part.text.strip()')
kit("has the model's name built in", "model", "request.model", '"zenith-0"')
kit("forgets the key", "key", '{"x-zenith-key": key} if key else {}', "{}")
kit("forgets the system prompt", "options", '"system": request.system,', "")
kit("loses a temperature of zero", "options", "if value is not None}", "if value}")
kit("claims a seed that it never sends", "options", '"top_p", "stop"}', '"top_p", "stop", "seed"}')
kit("sends only the first stop sequence", "options", "list(request.stop)", "list(request.stop[:1])")
kit("swaps temperature and top_p", "options",
    '"temperature": request.temperature', '"temperature": request.top_p',
    '"top_p": request.top_p', '"top_p": request.temperature')
kit("ignores the output cap", "options", "request.max_output_tokens", "4096")
kit("takes any tool choice for auto", "options",
    "request.tool_choice,", 'request.tool_choice and "auto",')
kit("leaves out a tool's schema", "options", ', "schema": tool.parameters', "")
kit("asks for JSON without the schema", "options",
    "request.output_schema,", 'request.output_schema and "json",')
kit("changes the caller's schema", "options",
    "        body = {\n",
    "        for tool in request.tools:\n"
    '            tool.parameters["additionalProperties"] = False\n'
    "        body = {\n")
kit("drops unknown parts in silence", "parts",
    'decisions.append(Decision(place, Disposition.REJECTED, "Zenith cannot carry this part"))', "")
kit("crashes on an image's URL", "parts", "Image(url=None)", "Image()")
kit("leaves an image as bytes", "parts", "base64.b64encode(part.data).decode()", "part.data")
kit("forgets that a tool failed", "parts", ', "failed": part.is_error', "")
kit("leaves out an earlier call's arguments", "parts", ', "arguments": part.arguments', "")
kit("puts the key in the path", "secrets", '"/chat"', 'f"/chat?key={self.endpoint.api_key()}"')
kit("misspells a field of the provider's", None, '"limit": request', '"limits": request')
raw("reads the key once", "key-rotation",
    "{self.endpoint.api_key()}", "{self.key}",
    "super().__init__(endpoint)", "super().__init__(endpoint); self.key = endpoint.api_key()")
raw("ignores the endpoint's headers", "headers", ", **self.endpoint.headers}", "}")
raw("takes the text of a message with an image", "parts", ", decisions=decisions", "")
raw("loses a seed of zero", "options", "request.seed", "request.seed or None")
raw("closes the user's client", "http-client", "self.own.aclose()", "self.client.aclose()")

# The reply.
kit("ignores tool calls", "tool-call", "if call := frame.call:", "if call := None:")
kit("joins parallel calls", "parallel-tool-calls", "index=call.index, ", "")
kit("shows reasoning as text", "reasoning", "reply.reasoning(", "reply.text(")
kit("drops reasoning", "reasoning", "reply.reasoning(frame.thought)", "")
kit("strips each delta", "text", "reply.text(frame.text)", "reply.text(frame.text.strip())")
kit("skips blank deltas", "white-space",
    "reply.text(frame.text)", "reply.text(frame.text.strip() and frame.text)")
kit("takes the output cap for a stop", "finish-reason", "Finish.LENGTH", "Finish.STOP")
kit("takes a filtered reply for a stop", "other-finishes", "Finish.CONTENT_FILTER", "Finish.STOP")
kit("ends before the usage", "usage", "if frame.end and", "if frame.reason and")
kit("leaves cache reads out of the input", "cache-read-usage", " + counts.cache_read", "")
kit("does not report cache writes", "cache-write-usage",
    "cache_write_tokens=counts.cache_write,", "")
kit("leaves reasoning out of the output", "reasoning-usage", " + counts.thought", "")
kit("loses the call's id", None, "return frame.id", "return None")
kit("presumes an ending", "truncation",
    "reply.text(frame.text)", "reply.text(frame.text); reply.stop(Finish.STOP, final=False)")
raw("reads an error as success", "stream-error", 'if "error" in frame:', "if False:")
raw("loses an error's words", "stream-error", 'frame["error"]["message"]', '"Zenith failed"')
raw("keeps only the last fragment", "tool-fragments",
    'call["arguments"] += piece', 'call["arguments"] = piece')
raw("fails a call with no arguments", "empty-tool-call", ' or "{}"', "")
raw("keeps one call", "parallel-tool-calls", 'piece["index"]', "0")
raw("ends a tool call as a stop", "tool-call", '"tools": "tool_calls"', '"tools": "stop"')
raw("holds arguments back in silence", "tool-progress",
    'self.output(ProviderArguments, piece.get("arguments", ""))', "")
raw("makes broken arguments empty", "broken-tool-call",
    'json.loads(call["arguments"] or "{}")',
    'json.loads(call["arguments"]) if call["arguments"].endswith("}") else {}')
raw("decodes each item by itself", "chunking",
    "(self.rest + item)", '(self.rest + item.decode(errors="ignore").encode())')
raw("splits lines as Unicode does", "white-space",
    "json.loads(data)", "json.loads(data.decode().splitlines()[0])")
raw("completes at the end of any body", "truncation",
    "        return ()", "        self.complete()\n        return self.more()")
raw("reports a cut as a refusal", "truncation",
    "        return ()",
    '        return [ProviderFailed(SpectreError("provider_truncated", "cut"))]')
raw("skips a broken frame", "malformed",
    'raise SpectreError("provider_protocol_error", "Zenith sent broken JSON") from None', "pass")
raw("lets a JSON error out", "malformed", "except ValueError:", "except KeyError:")
raw("takes a comment for data", None, 'block.startswith(b"data:") and ', "")
raw("starts at every frame", "started-first", "self.started = True", "pass")
raw("does not split a long delta", "delta-size", "self.bounds.max_delta_bytes", "1 << 30")
raw("shares a buffer among calls", "concurrent",
    "        return ZenithDecoder(bounds)",
    '        decoder = vars(self).setdefault("shared", ZenithDecoder(bounds))\n'
    "        decoder.__init__(bounds)\n"
    "        return decoder")

# Failures.
kit("tries again by itself", "one-request",
    "    def decoder(",
    "    async def open(self, descriptor, bounds):\n"
    "        try:\n"
    "            return await super().open(descriptor, bounds)\n"
    "        except Exception:\n"
    "            return await super().open(descriptor, bounds)\n"
    "    def decoder(")
raw("never looks at the status", "statuses", "if not response.is_success:", "if False:")
raw("lets raise_for_status out", "statuses",
    "raise await refusal(response)", "await response.aclose(); response.raise_for_status()")
raw("takes a gateway's timeout for a refusal", "statuses", "{502, 504, 520", "{502, 520")
raw("gives a status no dispatch", "statuses",
    "dispatch=Dispatch.UNKNOWN if status in MAY_HAVE_RUN else Dispatch.REFUSED,", "")
raw("would retry a bad key", "statuses", "status in TRANSIENT", "True")
raw("would not retry a rate limit", "statuses", "status in TRANSIENT", "status >= 500")
raw("leaves the status off its error", "statuses", "status=status,", "")
raw("takes every error body for JSON", "error-body",
    '(await body.receive() or b"").decode(errors="replace")',
    'json.loads(await body.receive() or b"")["error"]["message"]')
raw("ignores Retry-After", "retry-after", "float(wait) if wait.isdigit() else None", "None")
raw("crashes on a date in Retry-After", "retry-after", "if wait.isdigit()", "if wait")
raw("follows redirects", "redirect", "follow_redirects=False", "follow_redirects=True")
raw("takes every broken connection for unsent", "broken-connection",
    "(httpx.ConnectError, httpx.ConnectTimeout)", "httpx.TransportError")
raw("takes a refused connection for sent", "not-sent",
    "(httpx.ConnectError, httpx.ConnectTimeout)", "httpx.ConnectTimeout")
raw("lets an error out of receive", "broken-connection",
    'raise SpectreError("provider_truncated", "broke off", retryable=True) from error', "raise")
raw("catches only a clean hang-up", "broken-connection",
    "        except httpx.HTTPError as error:\n            raise SpectreError(\n",
    "        except httpx.RemoteProtocolError as error:\n            raise SpectreError(\n")
raw("quotes its headers in an error", "error-secrets", '"no answer"', 'f"no answer to {headers}"')
raw("quotes a URL that holds the key", "error-secrets",
    "+ descriptor.path", '+ descriptor.path + f"?key={self.endpoint.api_key()}"',
    "Zenith answered", "{response.url} answered")
raw("keeps the client's five-second timeout", "patience",
    ", timeout=httpx.Timeout(None, connect=10)", "")

# Conduct.
kit("sleeps on the loop", "non-blocking",
    "    def headers(self, key):\n", "    def headers(self, key):\n        time.sleep(0.12)\n")
kit("keeps every frame", "memory",
    "reply.text(frame.text)",
    'reply.text(frame.text); vars(self).setdefault("seen", []).append(frame)')
raw("reads the whole reply first", "streaming", "stream=True", "stream=False")
raw("waits for a full buffer", "streaming", "aiter_bytes()", "aiter_bytes(4096)")
raw("uses the blocking client", "round-trip",
    "return await self.client.send(request, stream=True, follow_redirects=False)",
    "return httpx.post(url, json=descriptor.body, timeout=1.2, verify=False)")
raw("uses asyncio", "round-trip",
    "response = await self.send(descriptor)",
    "asyncio.get_running_loop(); response = await self.send(descriptor)")
raw("ignores the size of an item", "item-size",
    "Body(response, bounds.max_transport_chunk_bytes)", "Body(response, 1 << 30)")
raw("lets an unended event grow", "event-past-limit", 'len(self.rest.rstrip(b"\\n"))', "0")
raw("reads an error body of any size", "error-bound",
    "    async with contextlib.aclosing(Body(",
    "    try:\n"
    "        await response.aread()\n"
    "    except httpx.HTTPError:\n"
    '        return SpectreError("provider_truncated", "broke off", retryable=True)\n'
    "    async with contextlib.aclosing(Body(")
raw("never closes a response", "hang-up", "await self.response.aclose()", "pass")
raw("leaves a refusal's connection open", "sockets",
    "    async with contextlib.aclosing(Body(response, 2000)) as body:\n"
    '        words = (await body.receive() or b"").decode(errors="replace")',
    "    words = response.reason_phrase")
raw("never closes its client", "sockets", "await self.own.aclose()", "pass")
raw("keeps the response on the adapter", "concurrent",
    "        return Body(response, bounds.max_transport_chunk_bytes)",
    '        if last := vars(self).get("body"):\n'
    "            await last.aclose()\n"
    "        self.body = Body(response, bounds.max_transport_chunk_bytes)\n"
    "        return self.body")
raw("keeps the client's cap of 100 connections", None,
    "verify=False,", "verify=False, limits=httpx.Limits(max_connections=100),")

# Bugs that got past the suite when they were planted with no sight of the checks' code.
kit("sends the repr of an image's bytes", "parts",
    "base64.b64encode(part.data).decode()", "str(base64.b64encode(part.data))")
kit("sends the repr of a call's arguments", "parts", ": part.arguments", ": str(part.arguments)")
kit("sends only a tool's properties", "options",
    "tool.parameters}", '{"type": "object", "properties": tool.parameters["properties"]}}')
raw("sorts calls by their ids", "parallel-tool-calls",
    "in self.calls.values()", 'in sorted(self.calls.values(), key=lambda call: call["id"])')

# Bugs that were looked for with the checks in view, to find their gaps.
kit("does not say which call a result is for", "parts", '"result": part.call_id, ', "")
kit("calls every image a PNG", "parts", "part.media_type", '"image/png"')
kit("sends one of several results", "parts",
    "lower_all(turn.content, f",
    'lower_all(turn.content[: 1 if turn.role == "tool" else 9], f')
kit("lets the system prompt replace system turns", "options",
    "enumerate(request.messages)\n",
    "enumerate(request.messages)\n"
    '            if not (request.system and turn.role == "system")\n')
kit("takes an unknown reason for a stop", None,
    "frame.reason, frame.reason", "frame.reason, Finish.STOP")
raw("drops the path of base_url", "base-url",
    "self.endpoint.base_url + descriptor.path",
    "httpx.URL(self.endpoint.base_url).join(descriptor.path)")
raw("asks for gzip and does not undo it", "compression", "aiter_bytes()", "aiter_raw()")
raw("takes the model out of the descriptor", "descriptor-reuse",
    "+ descriptor.path", '+ descriptor.path + "/" + descriptor.body.pop("model", "")')
raw("writes the key into the descriptor", "descriptor-reuse",
    "        url = ", '        descriptor.body["key"] = self.endpoint.api_key()\n        url = ')
raw("does not split long reasoning", "delta-size",
    'self.output(ProviderReasoning, frame.get("thought", ""))',
    'self.events += [ProviderReasoning(frame["thought"])] if "thought" in frame else []')
raw("turns a cancellation into an error", "hang-up",
    'except httpx.HTTPError as error:\n            raise SpectreError("provider_truncated"',
    'except BaseException as error:\n            raise SpectreError("provider_truncated"')
raw("makes up its own call ids", "tool-call", 'ToolCall(call["id"],', 'ToolCall(call["name"],')
raw("goes on after an error", "stream-error",
    'self.end(ProviderFailed(SpectreError("provider_error", frame["error"]["message"])))',
    'self.events += [ProviderFailed(SpectreError("provider_error", frame["error"]["message"]))]')
raw("skips a delta that repeats", "white-space",
    '        self.output(ProviderDelta, frame.get("text", ""))',
    '        if frame != vars(self).get("last"):\n'
    '            self.output(ProviderDelta, frame.get("text", ""))\n'
    "        self.last = frame")
raw("looks for an end marker anywhere", "white-space",
    "        for block in blocks:\n",
    "        for block in blocks:\n"
    '            if b"[DONE]" in block:\n'
    "                break\n")
