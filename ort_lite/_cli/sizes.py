"""``--dim NAME=N``, and for timing ``--dim NAME=LOW..HIGH``."""

import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ort_lite._base.typical_sizes import require_names


class Sizes(NamedTuple):
    typical: dict[str, int]
    ranges: dict[str, range]

    @staticmethod
    def of(settings: Sequence[str], allow_ranges: bool = False) -> "Sizes":
        sizes = Sizes({}, {})
        for setting in settings:
            found = re.fullmatch(r"(.+)=(\d{1,10})(?:\.\.(\d{1,10}))?", setting)
            if not found or (found[3] and not allow_ranges):
                raise ValueError(f"--dim {setting}: give NAME=N{' or NAME=LOW..HIGH' if allow_ranges else ''}")
            name, low, high = found.groups()
            if name in sizes.typical or name in sizes.ranges:
                raise ValueError(f"--dim gives {name!r} twice")
            if high is None:
                sizes.typical[name] = int(low)
            elif int(low) <= int(high):
                sizes.ranges[name] = range(int(low), int(high) + 1)
            else:
                raise ValueError(f"--dim {setting}: give the lower size first")
        return sizes

    def require_among(self, names: Collection[str]) -> None:
        require_names("--dim", (*self.typical, *self.ranges), names)

    def middle(self) -> dict[str, int]:
        return self.typical | {name: sizes[len(sizes) // 2] for name, sizes in self.ranges.items()}

    def drawn(self) -> Iterator[dict[str, int]]:
        """Sizes from the ranges, without end: the lowest, the highest, and then at random, the same each time."""
        generator = random.Random(0)
        for end in (0, -1):
            yield {name: sizes[end] for name, sizes in self.ranges.items()}
        while True:
            yield {name: generator.choice(sizes) for name, sizes in self.ranges.items()}


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
