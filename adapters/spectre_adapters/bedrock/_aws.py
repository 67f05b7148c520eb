"""Finding AWS credentials and signing with them. This is the only module that uses botocore.

Both functions block, if only to import it, so they are for a worker thread.
"""

import bisect
import time
from collections.abc import Mapping

import httpx

from spectre import Credential, SpectreError

PARTS = ("access_key_id", "secret_access_key", "session_token")

# Keys that never expire are looked up again after this long, in case they were replaced.
_LONGEST_LIFE = 3600
_PASSING_CODES = ("Throttling", "ThrottlingException", "TooManyRequestsException")


def find_credential(provider: str, profile: str | None) -> Credential:
    """Asks botocore's whole chain. A new session each time keeps nothing that was refused."""
    from botocore import exceptions
    from botocore.credentials import RefreshableCredentials
    from botocore.session import Session

    try:
        found = Session(profile=profile).get_credentials()
        frozen = found and found.get_frozen_credentials()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise _failure(provider, error) from None
    if not frozen:
        raise SpectreError(
            "missing_api_key",
            f'provider "{provider}" has no AWS credentials: set AWS_ACCESS_KEY_ID and '
            'AWS_SECRET_ACCESS_KEY, name a profile in the wire setting "aws_profile", '
            "or put a Bedrock API key in AWS_BEARER_TOKEN_BEDROCK",
        )
    life = _LONGEST_LIFE
    if isinstance(found, RefreshableCredentials):
        # botocore tells only whether they expire within some time, and not when.
        life = bisect.bisect(range(1, _LONGEST_LIFE + 1), False, key=found.refresh_needed)
    values = frozen.access_key, frozen.secret_key, frozen.token
    parts = {name: value for name, value in zip(PARTS, values, strict=True) if value}
    return Credential(parts=parts, expires_at=time.time() + life)


def _failure(provider: str, error: Exception) -> SpectreError:
    """Only the kind of error is told, since botocore quotes the output of a credential process."""
    from botocore import exceptions

    kind = type(error).__name__
    passes = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error, exceptions.ClientError):
        kind = error.response.get("Error", {}).get("Code") or kind
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        passes = status >= 500 or kind in _PASSING_CODES
    elif isinstance(error, exceptions.CredentialRetrievalError):
        passes = error.kwargs.get("provider") == "container-role"
    cure = "try again later" if passes else "see what `aws sts get-caller-identity` says"
    return SpectreError(
        "missing_api_key",
        f'provider "{provider}" could not get AWS credentials ({kind}): {cure}',
        retryable=passes,
    )


def signature(request: httpx.Request, parts: Mapping[str, str], region: str) -> dict[str, str]:
    """The headers of Signature Version 4. Those that a proxy might rewrite are not signed."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    headers = {
        name: value
        for name, value in request.headers.items()
        if name in ("host", "content-type") or name.startswith("x-amz")
    }
    signed = AWSRequest(request.method, str(request.url), headers, request.content)
    SigV4Auth(Credentials(*map(parts.get, PARTS)), "bedrock", region).add_auth(signed)
    return dict(signed.headers)
