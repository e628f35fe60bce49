"""What an export did to the weights."""

from dataclasses import dataclass, field


@dataclass
class ExportReport:
    """What `export_pretrained` returns. Print it for a summary.

    Attributes:
        errors: For each quantized weight, ‖written − source‖ / ‖source‖.
        unpacked: The quantized weights that the layout cannot hold, which are written in the model's dtype.
        reasons: Why, for each of those.
        layout: The folder's.
        readers: The libraries and servers that this layout is meant for.
        activation_scales: How many were written back as they were loaded.
    """

    errors: dict[str, float] = field(default_factory=dict)
    unpacked: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    layout: str = "plain"
    readers: str = ""
    activation_scales: int = 0

    @property
    def largest_error(self) -> float:
        return max(self.errors.values(), default=0.0)

    def __str__(self) -> str:
        rounded = [name for name, error in self.errors.items() if error]
        text = f"{len(self.errors) - len(rounded)} of {len(self.errors)} quantized weights are written exactly."
        if rounded:
            worst = max(rounded, key=self.errors.__getitem__)
            text += f" The others are rounded once, by up to {self.largest_error:.2%} in {worst!r}."
        if self.unpacked:
            text += f" The layout cannot hold {len(self.unpacked)} in low bit, such as {self.unpacked[0]!r}"
            text += f": {reason}." if (reason := self.reasons.get(self.unpacked[0])) else "."
        if self.activation_scales:
            text += f" {self.activation_scales} scales for activations are unchanged, and were not calibrated again."
        return f"{text} The layout is {self.layout!r}, for {self.readers}."
