"""``ort-lite cache``."""

import os
from argparse import Namespace
from collections.abc import Sequence

from ort_lite._base import cache_space
from ort_lite._base.cache_space import Entry
from ort_lite._cli.display import print_table, printable, size_text


def cache(options: Namespace) -> None:
    place, limit = printable(str(cache_space.location())), size_text(cache_space.limit())
    try:
        home = cache_space.readable_home()
        entries = cache_space.entries_in(home)
    except FileNotFoundError:
        print(f"The cache in {place} is empty. Its limit is {limit}.")
        return
    except OSError as error:
        raise OSError(f"the cache in {place} is not used: {error.strerror or error}") from None
    if options.clear:
        with cache_space.locked() as space:
            space.clear()
        left = [entry for entry in entries if os.path.lexists(entry.path)]
        print(f"Removed {_size([entry for entry in entries if entry not in left])} from the cache in {place}.")
        if left:
            print(f"{_size(left)} could not be removed, or is being opened.")
        return
    state = "" if cache_space.is_writable(home) else " It is read-only."
    print(f"The cache in {place} holds {_size(entries)}. Its limit is {limit}.{state}\n")
    models = [entry for entry in entries if entry.path.is_dir()]
    kinds = {"compiled models": models, "kernels and records": [entry for entry in entries if entry not in models]}
    print_table("Entries", ["kind", "count", "size"], ((kind, len(own), _size(own)) for kind, own in kinds.items()))


def _size(entries: Sequence[Entry]) -> str:
    return size_text(sum(entry.size for entry in entries))
