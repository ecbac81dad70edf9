"""The dates of a result's rows, in a form that can pass through compiled code."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """A pandas index or None, as a static part of a result. A pandas index cannot be hashed."""

    index: Any

    def __hash__(self) -> int:
        return 0 if self.index is None else len(self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return False
        return self.index is other.index or (self.index is not None and self.index.equals(other.index))
