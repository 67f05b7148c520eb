"""Getting an access token. This is the only module that uses google-auth."""

import time
from datetime import UTC

import attrs

from spectre import Credential, SpectreError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_USUAL_LIFE = 3600


@attrs.frozen
class AccessToken(Credential):
    """`quota_project` is billed for the calls of a person's own login. It is no secret."""

    quota_project: str | None = attrs.field(default=None, kw_only=True)


def fetch_token(provider: str, service_account_file: str | None) -> AccessToken:
    """This blocks. The files are read each time, so that a replaced key is found."""

    def failure(problem: str, *, retryable: bool = False) -> SpectreError:
        message = f'provider "{provider}" {problem}'
        return SpectreError("missing_api_key", message, retryable=retryable)

    try:
        import google.auth
        import requests
        from google.auth import exceptions
        from google.auth.transport.requests import Request
        from google.oauth2.service_account import Credentials
    except ImportError:
        raise SpectreError(
            "missing_extra",
            f'provider "{provider}" needs google-auth to get an access token: '
            'pip install ".[vertex]" in a clone of Spectre, or pass api_key=',
        ) from None

    found = None
    try:
        with requests.Session() as session:
            request = Request(session)
            if service_account_file is None:
                found, _ = google.auth.default(_SCOPES, request)
            else:
                found = Credentials.from_service_account_file(service_account_file, scopes=_SCOPES)
            found.refresh(request)
    # A file whose JSON is not an object gives the AttributeError.
    except (exceptions.GoogleAuthError, OSError, ValueError, AttributeError) as error:
        is_network = any(isinstance(e, exceptions.TransportError) for e in (error, error.__cause__))
        passes = is_network or getattr(error, "retryable", False)
        if passes:
            problem, cure = "could not reach Google's token service", "try again later"
        elif found is not None:
            problem = "was refused an access token by Google"
            cure = "log in again, or replace the service account's key"
        elif service_account_file is not None:
            problem = "could not read its service account's key"
            cure = 'check the wire setting "service_account_file"'
        else:
            problem = "found no Google credentials"
            cure = (
                "run `gcloud auth application-default login`, or set "
                "GOOGLE_APPLICATION_CREDENTIALS to a credentials file"
            )
        # Google's own words are left out, since they may quote a key file or a token.
        raise failure(f"{problem} ({_code(error)}): {cure}", retryable=passes) from None
    expiry = found.expiry and found.expiry.replace(tzinfo=UTC).timestamp()
    return AccessToken(
        found.token,
        expires_at=expiry or time.time() + _USUAL_LIFE,
        quota_project=found.quota_project_id,
    )


def _code(error: Exception) -> str:
    """OAuth's name for the refusal, such as `invalid_grant`, or else the kind of error."""
    match error.args:
        case (_, {"error": str(code)}) if code.isidentifier():
            return code[:64]
    return type(error).__name__
