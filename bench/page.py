"""Tables and charts for docs/performance.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def chart(name: str, axis: str, groups: Sequence[str], bars: Mapping[str, Sequence[float]]) -> str:
    """Draws ratios as bars, and returns the Markdown that shows them."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + len(groups) * (0.12 + 0.16 * len(bars))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(bars)
    for index, (label, ratios) in enumerate(bars.items()):
        places = [group - 0.4 + (index + 0.5) * height for group in range(len(groups))]
        drawn = axes.barh(places, ratios, height, label=label)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(groups)), groups)
    axes.set(xlabel=axis, ylim=(len(groups) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    if len(bars) > 1:
        figure.legend(loc="outside upper center", ncols=len(bars), frameon=False)
    (DOCS / "charts").mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(DOCS / "charts" / f"{name}.svg", metadata={"Date": None, "Creator": None})
    return f"![{axis}](charts/{name}.svg)"


def replace_section(name: str, text: str) -> None:
    page = DOCS / "performance.md"
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    changed, count = pattern.subn(lambda m: f"{m[1]}\n{text}\n\n{m[2]}", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} must hold one section named {name}, not {count}")
    page.write_text(changed)
