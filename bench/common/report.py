"""Progress, targets, Markdown tables and bar charts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

OURS = "Troupe"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Target:
    name: str
    bound: float
    ratio: float | None  # None: not measured
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "not measured"
        return (
            "met"
            if (self.ratio <= self.bound if self.at_most else self.ratio >= self.bound)
            else "**missed**"
        )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def targets_table(targets: Iterable[Target]) -> str:
    return markdown_table(
        ["Ratio", "Target", "Measured", "Result"],
        (
            [
                t.name,
                f"{'≤' if t.at_most else '≥'} {t.bound:g}",
                "" if t.ratio is None else f"{t.ratio:.2f}",
                t.verdict,
            ]
            for t in targets
        ),
    )


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """An SVG image with a bar for each system in each group, all on one scale."""
    width, left, longest, line = 680, 110, 510, 22
    scale = longest / max(value for bars in groups.values() for value in bars.values())
    y = 28
    parts = [f'<text x="12" y="{y}" font-size="15" font-weight="bold">{escape(title)}</text>']
    for heading, bars in groups.items():
        y += line + 10
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for system, value in bars.items():
            y += line
            colour = "#0b6bcb" if system == OURS else "#9aa5b1"
            parts += [
                f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(system)}</text>',
                f'<rect x="{left}" y="{y - 13}" width="{value * scale:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{left + value * scale + 6:.0f}" y="{y}">{value:.0f}</text>',
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + line}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2933">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, f"<title>{escape(title)}</title>", background, *parts, "</svg>\n"])
