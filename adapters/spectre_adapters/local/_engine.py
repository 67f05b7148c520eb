"""A loaded model. Everything here blocks, the import included."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ctranslate2

from spectre import Finish
from spectre_adapters.local._chat import Chat
from spectre_adapters.local._decoder import Ended
from spectre_adapters.local._files import CONVERTED_WEIGHTS, damaged
from spectre_adapters.local._reply import Detokenizer, StopStrings
from spectre_adapters.local._settings import Settings


class Engine:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.chat = Chat(folder)
        self._repetition_penalty = settings.repetition_penalty
        try:
            self._generator = ctranslate2.Generator(
                str(folder), compute_type="auto", intra_threads=settings.threads or 0
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise damaged(folder / CONVERTED_WEIGHTS, error) from None

    def generate(
        self, prompt: list[int], body: Mapping[str, Any], emit: Callable[[str], bool]
    ) -> Ended:
        """Call `emit` after every token, with any new text, until it returns `False`."""
        detokenizer = Detokenizer(self.chat.decode, prompt if "prefix" in body else ())
        stops = StopStrings(body["stop"])
        room = self.chat.context - len(prompt)
        count = 0
        over = False

        def on_token(step: Any) -> bool:
            nonlocal count, over
            count += 1
            over = step.token_id in self.chat.end_tokens
            return over or not emit(stops.add(detokenizer.add(step.token_id))) or stops.found

        self._generator.generate_batch(
            [self.chat.spell(prompt)],
            include_prompt_in_result=False,
            max_length=min(body["max_output_tokens"] or room, room),
            end_token=self.chat.end_tokens,
            sampling_temperature=body["temperature"],
            sampling_topp=body["top_p"],
            sampling_topk=min(body["top_k"], len(self.chat.vocabulary)),
            repetition_penalty=self._repetition_penalty,
            callback=on_token,
        )
        emit(stops.add(detokenizer.rest(cut=not over)) + stops.held)
        return Ended(len(prompt), count, Finish.STOP if over or stops.found else Finish.LENGTH)

    def close(self) -> None:
        """Free the weights and end the engine's threads, whoever still refers to this object."""
        del self._generator
