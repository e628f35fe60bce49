"""A diagnosis as a picture."""

import os
import re
from collections import defaultdict
from typing import Any

_PANELS = {
    "rounding_error": "Rounding error over the weight",
    "update_to_resolution": "Update over the gap between levels",
    "noise_to_weight": "Noise over the weight, after {:,} steps",
    "state_at_ends": "Momentum at the ends of its range",
}
_MOST_KINDS = 10


def plot(findings: dict[str, Any], steps: int, path: str | os.PathLike[str]) -> None:
    """Parameters that differ only in their layer's number make one line. Those with a problem are ringed."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Drawing a diagnosis needs matplotlib. Install it, or print the table.") from error
    kinds: dict[str, dict[int, Any]] = defaultdict(dict)
    for name, finding in findings.items():
        number = re.search(r"(?:^|\.)(\d+)\.", name)
        kind = name[number.end() :] if number else name
        kinds[kind.removesuffix(".weight")][int(number[1]) if number else -1] = finding
    largest = sorted(kinds, key=lambda kind: -sum(x.bytes * (1e9 if x.problem else 1) for x in kinds[kind].values()))
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (field, title) in zip(figure.subplots(2, 2, sharex=True).flat, _PANELS.items()):
        for index, kind in enumerate(largest[:_MOST_KINDS]):
            points = {layer: x for layer, x in kinds[kind].items() if getattr(x, field)}
            axes.plot(list(points), [getattr(x, field) for x in points.values()], ".-", color=f"C{index}", label=kind)
            ringed = {layer: getattr(x, field) for layer, x in points.items() if x.problem}
            axes.plot(list(ringed), list(ringed.values()), "o", color="black", fillstyle="none", markersize=9)
        has_points = any(len(line.get_ydata()) for line in axes.lines)
        axes.set(title=title.format(steps), yscale="log" if has_points else "linear")
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.supxlabel("Layer (-1 is outside the layers). A ring marks a parameter that is at risk", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(os.path.expanduser(path), dpi=90)
