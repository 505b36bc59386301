"""The ``dims`` that a user gives: typical sizes, by the names that a model's inputs have for them."""

import numbers
from collections.abc import Collection, Iterable, Mapping

TypicalSizes = Mapping[str, int]

_LARGEST = 2**31 - 1


def require_names(setting: str, given: Iterable[str], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            known = f"they have {', '.join(map(repr, dict.fromkeys(names)))}" if names else "they name none"
            raise ValueError(f"{setting} gives the size {name!r}, which no input of the model has; {known}")


def checked_dims(dims: TypicalSizes | None, names: Collection[str] | None) -> dict[str, int]:
    """``names`` are the model's, or None if they are not known."""
    if dims is None:
        return {}
    if not isinstance(dims, Mapping):
        raise TypeError(f"dims is {type(dims).__name__}, but must map names to sizes, as in {{'batch': 32}}")
    if names is not None:
        require_names("dims", dims, names)
    for name, size in dims.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"dims gives {size!r} for {name!r}, but a size must be a whole number")
        if not 0 <= size <= _LARGEST:
            raise ValueError(f"dims gives {size} for {name!r}, but a size must be from 0 to {_LARGEST}")
    return {name: int(size) for name, size in dims.items()}
