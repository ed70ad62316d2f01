"""What was read, in numbers."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    """What DATA has given so far."""

    place: str = ""  # Of the latest row.
    files: list[str] = field(default_factory=list)
    examples: int = 0
    tokens: int = 0
    labels: int = 0
    desirable: int = 0  # Of the examples, for KTO.
    media: Counter[str] = field(default_factory=Counter)  # Files, by their modality.
    # How many examples have so many tokens, and so many labels.
    lengths: Counter[int] = field(default_factory=Counter)
    label_counts: Counter[int] = field(default_factory=Counter)
    # For each thing that befell rows or files: how many, of which, and the place of the first.
    incidents: dict[str, tuple[int, str, str]] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        return max(self.lengths, default=0)

    def add(self, tokens: int, labels: int) -> None:
        self.examples += 1
        self.tokens += tokens
        self.labels += labels
        self.lengths[tokens] += 1
        self.label_counts[labels] += 1

    def record(self, incident: str, of: str = "rows") -> None:
        count, _, place = self.incidents.get(incident, (0, of, self.place))
        self.incidents[incident] = (count + 1, of, place)

    def warnings(self) -> list[str]:
        """Advice follows an incident, on a line of its own."""
        texts = []
        for incident, (count, of, place) in self.incidents.items():
            what, newline, advice = incident.partition("\n")
            total = f" ({count:,} {of} in all)" if count > 1 else ""
            texts.append(f"{place}: {what}{total}{newline}{advice}")
        return texts
