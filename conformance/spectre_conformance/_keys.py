"""The made-up keys that an adapter is given, and how to recognize one."""

import re

import httpx

from spectre import Credential, Dispatch, SpectreError
from spectre.adapter import Adapter
from spectre_conformance._subject import Subject


class Keys:
    """Stands in for the runtime as the source of an endpoint's credential.

    `given` is the user's, and `sent` is what the adapter resolved that to. While `refusal` is
    set, asking for either raises it.
    """

    def __init__(self, subject: Subject) -> None:
        self._all = [Credential(key) if isinstance(key, str) else key for key in subject.keys]
        self.given = self.sent = next(iter(self._all), None)
        self.refusal: SpectreError | None = None

    def use(self, which: int) -> None:
        self.given = self.sent = self._all[which]

    def credential(self) -> Credential | None:
        if self.refusal is not None:
            raise self.refusal
        return self.sent

    def api_key(self) -> str | None:
        credential = self.credential()
        return None if credential is None else credential.key

    async def resolve(self, adapter: Adapter) -> None:
        """Do what the runtime does before a request, but keep nothing for the next."""
        self.sent = self.given
        try:
            self.sent = await adapter.resolve_credential(self.given)
        except SpectreError as error:
            error.dispatch = Dispatch.NOT_SENT
            raise
        except (ConnectionError, httpx.NetworkError) as error:
            raise SpectreError(
                "missing_api_key",
                f"resolve_credential raised {type(error).__name__}",
                dispatch=Dispatch.NOT_SENT,
                retryable=True,
            ) from None

    def marks(self) -> list[str]:
        """Strings that occur only in the given key, such as an account's id. Finding one in a
        request shows that this key was used.
        """
        others = [text for other in self._all if other != self.given for text in _texts(other)]
        marks = [mark for text in _texts(self.given) for mark in (text, *_words(text))]
        return [mark for mark in marks if not any(mark in other for other in others)]

    def secrets(self) -> set[str]:
        """The strings that must not leak. If a key has several parts, the longest counts
        as secret.
        """
        texts = [*_texts(self.given), *_texts(self.sent)]
        longest = [max(_words(text), key=len, default=text) for text in texts]
        return {secret for secret in (*texts, *longest) if len(secret) > 5}


def _texts(credential: Credential | None) -> list[str]:
    return [*filter(None, (credential.key, *credential.parts.values()))] if credential else []


def _words(text: str) -> list[str]:
    return re.findall(r"[\w+/-]{6,}", text)
