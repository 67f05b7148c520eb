"""The chunks of a streamed `GenerateContentResponse`."""

from typing import Any

from msgspec import Struct

from spectre import Finish
from spectre.adapter import Bounds, Descriptor
from spectre_adapters.http import Frame, FrameDecoder, Reply
from spectre_adapters.http._decoder import Count
from spectre_adapters.http._reply import protocol_error

_FILTERS = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "ESCALATION", "MODEL_ARMOR"),
)
_FINISHES = {
    "STOP": Finish.STOP,
    "MAX_TOKENS": Finish.LENGTH,
    "CONTINUATION": Finish.LENGTH,
    **dict.fromkeys(_FILTERS, Finish.CONTENT_FILTER),
}


class _Call(Struct, gc=False, rename="camel"):
    id: str | None = None
    name: str | None = None
    args: dict[str, Any] | str | None = None
    partial_args: Any = None
    will_continue: bool | None = None


class _Part(Struct, gc=False, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None


class _Feedback(Struct, gc=False, rename="camel"):
    block_reason: str | None = None


class _Usage(Struct, gc=False, rename="camel"):
    prompt_token_count: Count | None = None
    tool_use_prompt_token_count: Count | None = None
    cached_content_token_count: Count | None = None
    candidates_token_count: Count | None = None
    thoughts_token_count: Count | None = None


class _Chunk(Frame, rename="camel"):
    response_id: str | None = None
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None


class ContentDecoder(FrameDecoder[_Chunk]):
    frame_type = _Chunk
    end_marker = b"[DONE]"  # Gateways add it.

    def __init__(self, descriptor: Descriptor, bounds: Bounds) -> None:
        super().__init__(descriptor, bounds)
        self._calls = 0
        self._traces = 0
        self._has_output = False
        self._stop_is_final = False

    def request_id(self, frame: _Chunk) -> str | None:
        return frame.response_id

    def read(self, frame: _Chunk, reply: Reply) -> None:
        for candidate in frame.candidates or ():
            if not candidate.index:
                self._read_candidate(candidate, reply)
        feedback = frame.prompt_feedback
        if feedback and _is_stated(feedback.block_reason):
            reply.stop(Finish.CONTENT_FILTER)
        if usage := frame.usage_metadata:
            output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
            prompt = usage.prompt_token_count
            reply.usage(
                input_tokens=prompt and prompt + (usage.tool_use_prompt_token_count or 0),
                # The wire leaves out zeros, and also counts that are not known yet.
                output_tokens=output or (None if self._has_output else 0),
                cache_read_tokens=usage.cached_content_token_count,
                reasoning_tokens=usage.thoughts_token_count,
            )

    def _read_candidate(self, candidate: _Candidate, reply: Reply) -> None:
        for part in (candidate.content and candidate.content.parts) or ():
            self._read_part(part, reply)
        reason = candidate.finish_reason
        if reason and _is_stated(reason):
            finish = _FINISHES.get(reason, reason)
            # Some servers say STOP on every chunk. It is final only after one that did not.
            reply.stop(finish, final=self._stop_is_final or finish is not Finish.STOP)
            self._stop_is_final = False
        else:
            self._stop_is_final = self._has_output

    def _read_part(self, part: _Part, reply: Reply) -> None:
        signature = part.thought_signature
        if part.text or part.function_call:
            self._has_output = True
        if part.thought and not part.function_call:
            reply.reasoning(part.text)
            reply.trace(self._traces, part.text, signature=signature)
            self._traces += bool(signature)
            return
        reply.text(part.text)
        if part.function_call:
            self._read_call(part.function_call, signature, reply)
        # A hosted tool's part is not sent back, so its signature cannot be either.
        elif signature and part.text is not None:
            reply.trace("answer", signature=signature)

    def _read_call(self, call: _Call, signature: str | None, reply: Reply) -> None:
        if not call.name or call.partial_args or call.will_continue:
            raise protocol_error("a function call that is not whole")
        self._calls += 1
        reply.tool_call(
            id=call.id,
            index=self._calls,
            name=call.name,
            arguments=call.args or {},
            signature=signature,
        )


def _is_stated(reason: str | None) -> bool:
    return reason is not None and reason != "" and not reason.endswith("_UNSPECIFIED")
