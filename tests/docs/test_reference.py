import re
from pathlib import Path

import attrs
import pytest

import spectre

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = "".join(
    path.read_text() for folder in ("spectre", "adapters") for path in (ROOT / folder).rglob("*.py")
)


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_error_code_is_listed():
    raised = set(re.findall(r'(?:Error|Timeout|_refuse|_find)\(\s*"([a-z]+(?:_[a-z]+)*)",', SOURCE))
    assert len(raised) > 50
    assert {code for code in raised if f"`{code}`" not in page("limits.md")} == set()


def test_every_listed_error_code_exists():
    table = page("limits.md").partition("| Code |")[2]
    listed = {
        code for row in table.splitlines() for code in re.findall(r"`(\w+)`", row.split(" | ")[0])
    }
    assert {code for code in listed if f'"{code}"' not in SOURCE} == set()


def test_every_limit_is_listed_with_its_default():
    for field in attrs.fields(spectre.Limits):
        assert f"| `{field.name}` | {field.default:,} |" in page("limits.md")


def test_every_option_and_event_is_listed():
    names = [*spectre.Options.__annotations__, *(kind.__name__ for kind in spectre.Event.__args__)]
    assert [name for name in names if f"`{name}`" not in page("streams.md")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"(?ms)^```.*?^```$", "", path.read_text())
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (path.parent / link).exists()] == []
