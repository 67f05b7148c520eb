"""Where a provider's requests go, and which of its vendor's variables go with them."""

import os
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import attrs

from spectre._catalog.presets import Vendor
from spectre._errors.error import SpectreError
from spectre._values.provider import Provider
from spectre.adapter import Preset

# The cloud adapters work out their own address, unless one of these variables gives it.
CLOUD_URL_VARIABLES: Mapping[object, tuple[str, ...]] = {
    "bedrock": ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"),
    "vertex-anthropic": ("ANTHROPIC_VERTEX_BASE_URL",),
    "vertex-gemini": ("GOOGLE_VERTEX_BASE_URL",),
}


@attrs.frozen
class Address:
    """Where one provider's requests go, and what goes with them.

    `key_variable` names the preset's environment variable, if its key may be sent to `base_url`. If
    it may not, and that variable is set, `withheld` names it instead. `headers` are the provider's
    own. At the preset's address they also include those from the environment.
    """

    base_url: str | None
    headers: Mapping[str, str] = attrs.field(repr=False)
    key_variable: str | None = None
    withheld: str | None = None


def address_of(provider: Provider, preset: Preset, api: object) -> Address:
    vendor = preset if isinstance(preset, Vendor) else Vendor(preset.api)
    declared = provider.base_url and _checked(provider.name, provider.base_url)
    if variable := _first_set(preset.url_variable, *_cloud_variables(api)):
        url = vendor.read_url(_read(variable))
        root = url.rstrip("/") if declared else _checked(provider.name, url, variable)
        usual: str | None = root.removesuffix(vendor.url_path) + vendor.url_path
    else:
        usual = preset.base_url and _checked(provider.name, preset.base_url)
        # A preset such as Azure's has no address of its own, so the declared one counts as its own.
        root = _origin(usual or declared or "")
    base_url = declared or usual
    keys = vendor.key_variables or (preset.key_variable,)
    if base_url and not f"{base_url.partition('?')[0]}/".startswith(f"{root.partition('?')[0]}/"):
        return Address(base_url, provider.headers, withheld=_first_set(*keys))
    return Address(base_url, _headers(provider, vendor), _first_set(*keys) or preset.key_variable)


def _headers(provider: Provider, vendor: Vendor) -> dict[str, str]:
    found = {name: _read(variable) for name, variable in vendor.header_variables.items()}
    for line in _read(vendor.custom_headers_variable).splitlines():
        name, _, value = line.partition(":")
        found[name.strip()] = value
    declared = {name.lower() for name in provider.headers}
    if provider.api_key is not None or provider.profiles:
        declared |= {"authorization", "x-api-key"}
    kept = {name: value for name, value in found.items() if value and name.lower() not in declared}
    return {**kept, **provider.headers}


def _read(variable: str | None) -> str:
    return os.environ.get(variable, "").strip() if variable else ""


def _first_set(*variables: str | None) -> str | None:
    return next(filter(_read, variables), None)


def _cloud_variables(api: object) -> tuple[str, ...]:
    if api == "bedrock" and _read("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS").lower() == "true":
        return ()
    return CLOUD_URL_VARIABLES.get(api, ()) if isinstance(api, str) else ()


def _origin(url: str) -> str:
    return urlsplit(url)._replace(path="", query="").geturl()


def _checked(provider: str, url: str, variable: str | None = None) -> str:
    """The URL in the form that adapters get. Errors never quote it, since it may hold a secret."""

    def invalid(problem: str) -> SpectreError:
        message = f'provider "{provider}" {problem}'
        return SpectreError("invalid_provider", message, field=None if variable else "base_url")

    where = variable or "base_url"
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\x00-\x20]", url.strip()):
        raise invalid(f'needs a whole URL as {where}, like "http://127.0.0.1:8080/v1"')
    if parts.username is not None:
        raise invalid(f"has a user name in its {where}: use api_key= or headers=")
    return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()
