"""The `sglang` dialect: an SGLang server, with its identity, tokenizer and cache reports."""

from spectre_adapters.sglang._adapter import SGLangAdapter

__all__ = ["SGLangAdapter"]
