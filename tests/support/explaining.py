"""What a call would send, found with `explain`, which dials nothing."""

import spectre

APIS = ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama"]


def lab(api="openai-chat", **more):
    return spectre.Provider("lab", api=api, base_url="https://x.invalid", api_key="k", **more)


async def explain(model, prompt="hi", *providers, **options):
    async with spectre.open_runtime(providers=providers) as runtime:
        return runtime.explain(prompt, model=model, **options)


def lines(found, disposition="dropped"):
    """The paths in a report that met this fate."""
    return [
        note.field
        for decision in found.report
        for note in decision.components or [decision]
        if note.disposition == disposition
    ]
