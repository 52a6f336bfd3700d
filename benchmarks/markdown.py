"""The lines of a Markdown table that sets Feedline's rates beside a peer's."""

from collections.abc import Sequence

RATIO = "Lowest ratio"


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def head(title: str, columns: Sequence[str]) -> str:
    return f"| {' | '.join([title, *columns, RATIO])} |\n|---{'|--:' * (len(columns) + 1)}|"


def line(name: str, rates: dict[str, float | None], peer: str) -> str:
    """It ends with the lowest of Feedline's rates over the peer's, in bold if that is a loss."""
    ours = [rate for column, rate in rates.items() if column != peer and rate is not None]
    theirs, ratio = rates.get(peer), ""
    if ours and theirs:
        ratio = f"{min(ours) / theirs:.2f}"
        ratio = f"**{ratio}**" if min(ours) < theirs else ratio
    return f"| {' | '.join([name, *map(figure, rates.values()), ratio])} |"
