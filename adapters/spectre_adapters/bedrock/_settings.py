"""Where a provider's Bedrock is, and whose credentials reach it."""

import os
import re
from typing import Literal

import msgspec

from spectre import SpectreError

_REGION = re.compile(r"[a-z]{2,8}(-[a-z]{1,16}){1,3}-[0-9]{1,3}")
# The regions outside Amazon's main partition, by how their names begin.
_DOMAINS = {
    "cn-": "amazonaws.com.cn",
    "eusc-": "amazonaws.eu",
    "eu-isoe-": "cloud.adc-e.uk",
    "us-iso-": "c2s.ic.gov",
    "us-isob-": "sc2s.sgov.gov",
    "us-isof-": "csp.hci.ic.gov",
}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`."""

    region: str | None = None
    """By default, `AWS_REGION` or else `AWS_DEFAULT_REGION`."""
    aws_profile: str | None = None
    """The profile in AWS's own files that gives the credentials, when no key is given."""
    structured_output: Literal["json_schema", "instruction", None] = None
    """`instruction` puts a schema in the system prompt. By default, the model's family decides."""


def region_of(provider: str, settings: Settings) -> str:
    region = settings.region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or ""
    if not _REGION.fullmatch(region):
        raise SpectreError(
            "invalid_provider",
            f'provider "{provider}" needs an AWS region, such as "us-east-1": '
            'set the wire setting "region", or AWS_REGION',
        )
    return region


def address_of(region: str) -> str:
    domains = (domain for start, domain in _DOMAINS.items() if region.startswith(start))
    return f"https://bedrock-runtime.{region}.{next(domains, 'amazonaws.com')}"
