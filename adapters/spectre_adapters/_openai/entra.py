"""Tokens from Microsoft Entra, which Azure takes in place of a key. Needs the extra `azure`."""

import re
from typing import Any

from azure.core.exceptions import AzureError
from azure.core.pipeline.transport import RequestsTransport
from azure.identity import ClientSecretCredential, DefaultAzureCredential

from spectre import Credential, SpectreError

_PRINCIPAL = ("tenant_id", "client_id", "client_secret")
# A managed identity's endpoint answers 410 while it is being updated.
_TRANSIENT = frozenset({408, 410, 429, 500, 502, 503, 504})
_CODE = re.compile(r"AADSTS\d{1,9}")


class _Watched(RequestsTransport):  # type: ignore[misc]
    """Notes whether the last request failed for a transient cause, which the SDK's error hides."""

    is_transient = False

    def send(self, request: Any, **options: Any) -> Any:
        # Only the probe for a managed identity is plain HTTP, and it fails wherever there is none.
        self.is_transient = request.url.startswith("https:")
        response = super().send(request, **options)
        self.is_transient = response.status_code in _TRANSIENT
        return response


def sign_in(provider: str, scope: str, given: Credential | None) -> Credential:
    """Blocks. Each sign-in starts afresh, so that a refused token is not handed out again."""
    parts = given.parts if given else {}
    if parts and parts.keys() != set(_PRINCIPAL):
        raise SpectreError(
            "invalid_api_key",
            f'provider "{provider}" has a key with the wrong parts: give {", ".join(_PRINCIPAL)}',
        )
    transport = _Watched()
    # Retries are the runtime's business.
    options: dict[str, Any] = {"transport": transport, "retry_total": 0}
    try:
        if parts:
            signer: Any = ClientSecretCredential(*(parts[name] for name in _PRINCIPAL), **options)
        else:
            signer = DefaultAzureCredential(**options)
        with signer:
            token = signer.get_token(scope)
    except (AzureError, ValueError) as error:
        # The SDK's words may quote a secret that it took from the environment.
        code = _CODE.search(str(error))
        cure = "run `az login`, or check the managed identity or the service principal"
        raise SpectreError(
            "missing_api_key",
            f'provider "{provider}" got no token from Entra '
            f"({code[0] if code else type(error).__name__}): "
            + ("try again" if transport.is_transient else cure),
            retryable=transport.is_transient,
        ) from None
    return Credential(token.token, expires_at=token.expires_on)
