"""The base of objects that a `with` block closes."""

from abc import ABC, abstractmethod
from typing import Self


class Closeable(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
