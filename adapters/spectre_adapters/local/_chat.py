"""A model's tokenizer and chat template."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from spectre import Dispatch, SpectreError
from spectre_adapters.local._files import CONFIG, damaged, read_json, unsupported

# A tokenizer looks for control tokens first and normalizes afterwards. So a mark that only the
# normalizer removes, put after every character that could begin one, keeps a message plain text
# and leaves its tokens as they would have been. These are Unicode noncharacters.
_MARK = "\ufdd0\ufdef\ufdd1"
_SURROGATE = re.compile("[\ud800-\udfff]")

_UNSTATED_CONTEXT = 2048
# Tokenizers that have no limit say 1e30.
_PLAUSIBLE_CONTEXT = range(2, 10**8)


class Chat:
    """Turns messages into tokens, and tokens into text."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / CONFIG, optional=True)
        generation = read_json(folder / "generation_config.json", optional=True)
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)

        self._tokenizer, controls = _load_tokenizer(folder / "tokenizer.json")
        self._marks = {ord(token[0]): token[0] + _MARK for token in controls if token}
        self._template = _load_template(folder, settings.get("chat_template"))
        self._named_tokens = {
            name: token
            for name, value in settings.items()
            if name.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self._longest_token = max(map(len, self.vocabulary), default=1)

        stated = (config.get("max_position_embeddings"), settings.get("model_max_length"))
        self.context: int = next(
            (size for size in stated if isinstance(size, int) and size in _PLAUSIBLE_CONTEXT),
            _UNSTATED_CONTEXT,
        )
        ends = [self.vocabulary.get(self._named_tokens.get("eos_token", ""))]
        for ids in (generation.get("eos_token_id"), config.get("eos_token_id")):
            ends += ids if isinstance(ids, list) else [ids]
        self.end_tokens = sorted({end for end in ends if isinstance(end, int) and end >= 0})
        if not self.end_tokens:
            raise unsupported("no end token", "set eos_token in its tokenizer_config.json")

    def encode(self, messages: Sequence[Mapping[str, str]], prefix: str = "") -> list[int]:
        """The prompt, which leaves room in the context for at least one token.

        `prefix` is the start of the answer. It follows the template's text, as a model's own
        words do, since a template would end the turn after it.
        """
        # Tokenizing cannot be interrupted, so a text that could never fit is refused first.
        size = len(prefix) + sum(len(turn["content"]) for turn in messages)
        if size > self.context * self._longest_token:
            raise self._too_long("the prompt")
        marked = [{**turn, "content": self._plain(turn["content"])} for turn in messages]
        text = self._render(marked) + self._plain(prefix)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        if not ids:
            raise _refused("it gave an empty prompt")
        if len(ids) >= self.context:
            raise self._too_long(f"the prompt of {len(ids)} tokens")
        self._check_all_are_shown(messages)
        return ids

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(
                self._named_tokens, messages=messages, add_generation_prompt=True
            )
        except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise _refused(str(error)) from None

    def _check_all_are_shown(self, messages: Sequence[Mapping[str, str]]) -> None:
        """Some templates skip a role that they do not know, or a system turn after the first.

        A template may also trim or rewrite a text, so it is tried on labels in the texts' place.
        """
        labelled = [{**turn, "content": f"turn-{n}-text"} for n, turn in enumerate(messages)]
        shown = set(re.findall(r"turn-\d+-text", self._render(labelled)))
        for turn, label in zip(messages, labelled, strict=True):
            if turn["content"].strip() and label["content"] not in shown:
                raise _refused(f"it leaves out a {turn['role']} message")

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def spell(self, ids: list[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token) for token in ids]

    def _plain(self, text: str) -> str:
        return _SURROGATE.sub("\ufffd", text).translate(self._marks)

    def _too_long(self, prompt: str) -> SpectreError:
        return SpectreError(
            "context_length_exceeded",
            f"{prompt} leaves no room in the model's context of {self.context} tokens: shorten it",
            dispatch=Dispatch.NOT_SENT,
        )


def _refused(why: str) -> SpectreError:
    return SpectreError(
        "invalid_request",
        f"the model's chat template failed on these messages ({why}): change them or the template",
        dispatch=Dispatch.NOT_SENT,
    )


def _load_tokenizer(path: Path) -> tuple[Any, list[str]]:
    spec = read_json(path)
    try:
        controls = [
            token
            for token in spec.get("added_tokens", ())
            if token.get("special") or token.get("control")
        ]
        for token in controls:
            token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": _MARK}, "content": ""}]
        if spec.get("normalizer"):
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec["truncation"] = spec["padding"] = None
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # From version 1.0, only a compiled tokenizer encodes.
        if hasattr(tokenizer, "compile"):
            tokenizer = tokenizer.compile()
        return tokenizer, [token["content"] for token in controls]
    except Exception as error:  # noqa: BLE001 - before 1.0, tokenizers raises plain Exception.
        raise damaged(path, error) from None


def _load_template(folder: Path, source: object) -> jinja2.Template:
    # These options and names are the ones that templates on the Hugging Face Hub are written for.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=_raise, strftime_now=time.strftime, tools=None)
    environment.filters["tojson"] = _to_json
    path = folder / "chat_template.jinja"
    try:
        if path.exists():
            source = path.read_text(encoding="utf-8")
        else:
            path = folder / "tokenizer_config.json"
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not isinstance(source, str):
            raise unsupported(
                "no chat template", "choose an instruction-tuned one, or add chat_template.jinja"
            )
        return environment.from_string(source)
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise damaged(path, error) from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})
