"""Models that run in this process, on CTranslate2. docs/local.md is the guide."""

from spectre_adapters.local._adapter import LocalAdapter

__all__ = ["LocalAdapter"]
