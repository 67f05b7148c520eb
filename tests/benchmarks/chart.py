"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
_ROW = re.compile(r"^\| (.+?) \| ([\d.]+) \|", re.MULTILINE)
_LEFT, _LONGEST, _STEP = 190, 420, 26


def draw():
    table = next(block for block in _PAGE.read_text().split("\n\n") if block.startswith("|"))
    rows = [(name.replace("`", ""), figure) for name, figure in _ROW.findall(table)]
    most, height = max(float(figure) for _, figure in rows), 48 + _STEP * len(rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">CPU µs per token, at the everyday load</text>',
    ]
    for number, (name, figure) in enumerate(rows):
        y, width = 38 + _STEP * number, float(figure) / most * _LONGEST
        colour = "#5b3fd6" if name.startswith("Spectre") else "#9aa0a6"
        lines += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{figure}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    _PAGE.with_suffix(".svg").write_text(draw())
