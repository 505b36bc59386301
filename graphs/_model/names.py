"""Names that nothing else in a model has."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._last_suffix = Counter[str]()

    def fresh(self, wanted: str) -> str:
        """``wanted`` if it is free, and otherwise ``wanted`` with a number."""
        name = wanted
        while name in self._taken:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._taken.add(name)
        return name
