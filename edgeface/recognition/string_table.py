"""A list of strings stored in two arrays, so that processes can share it without each holding Python objects."""

from collections.abc import Iterator, Sequence

import numpy as np


class StringTable:
    """An immutable list of strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._offsets = np.zeros(len(strings) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, map(str.encode, strings)), np.int64, len(strings)), out=self._offsets[1:])
        self._utf8 = np.frombuffer("".join(strings).encode(), np.uint8)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        """Return the string at a non-negative `index`."""
        return self._utf8[self._offsets[index] : self._offsets[index + 1]].tobytes().decode()

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
