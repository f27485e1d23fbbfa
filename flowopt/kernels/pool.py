"""Bound routines that are kept between calls, so that a warm call only fills in its arguments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_MOST_KEYS = 32
# Routines that touch more numbers than this take longer to run than to bind, and their memory is given back.
_LARGEST = 2**17


class Pool:
    """Each item has its own scratch memory, so it is lent to one caller at a time, on any thread."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Any]] = {}

    def take(self, key: Hashable) -> Any:
        """An idle item, or None."""
        try:
            return self._idle[key].pop()
        except LookupError:
            return None

    def give(self, key: Hashable, item: Any, size: int) -> None:
        """An item whose key is None is not kept."""
        if key is not None and size <= _LARGEST:
            if len(self._idle) >= _MOST_KEYS and key not in self._idle:
                self._idle = {}
            self._idle.setdefault(key, []).append(item)
