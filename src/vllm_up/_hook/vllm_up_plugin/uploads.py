"""On a DGX Spark, copies each weight out of its mapped file before it is uploaded.

That driver uploads from a mapped file several times more slowly. A clone has the same values.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from .channel import GIB

VARIABLE = "VLLMUP_CLONE_WEIGHTS"

# A copy takes from the GPU's own memory, and some models gather all their weights before they load.
_MOST_BYTES = GIB // 2


def clone(original: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
    living: weakref.WeakSet[Any] = weakref.WeakSet()
    for name, weight in original(*args, **kwargs):
        # A subclass, such as torchao's, may not survive it.
        is_plain = type(weight).__name__ == "Tensor" and weight.device.type == "cpu"
        if is_plain and weight.nbytes + sum(each.nbytes() for each in living) <= _MOST_BYTES:
            copy = weight.clone()
            living.add(copy.untyped_storage())
            yield name, copy
            del copy
        else:
            yield name, weight
