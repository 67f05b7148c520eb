"""A package that arrives only as another's dependency can vanish in that one's next release."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
OWN = {"spectre", "spectre_adapters", "spectre_conformance"}
# `spectre.web` subclasses its response only if the user's framework has brought it.
NEVER_NEEDED = {"starlette"}


def normalized(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imports():
    """Each absolute import in the source, with `from a import b` as `a.b`."""
    for folder in "spectre", "adapters", "conformance":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distributions_by_module():
    """By file, since several distributions share a namespace such as `azure` or `google`."""
    return {
        ".".join(file.with_suffix("").parts).removesuffix(".__init__"): name
        for distribution in importlib.metadata.distributions()
        for name in [normalized(distribution.name)]
        for file in distribution.files or ()
        if file.suffix == ".py"
    }


def test_every_package_that_the_source_imports_is_declared_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = set(map(normalized, project["dependencies"]))
    for extra, requirements in project["optional-dependencies"].items():
        if extra not in ("dev", "bench", "frameworks"):
            declared |= set(map(normalized, requirements))
    owners, needed = distributions_by_module(), set()
    for name in set(imports()):
        if name.partition(".")[0] not in OWN | sys.stdlib_module_names:
            while name not in owners and "." in name:
                name = name.rpartition(".")[0]
            needed.add(owners.get(name) or normalized(name))
    assert "trio" in needed
    assert needed - declared == NEVER_NEEDED
