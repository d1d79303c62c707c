"""Running a function on each block of a Ray dataset.

A task's result is a function of its block alone, and its counts come back with it. So a task that Ray runs again, after
its worker died, changes neither the rows nor the ledger. Only row lengths and counts pass through the driver.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np

from hfpad.arrays.ragged import offsets_of
from hfpad.errors import HfpadError


def is_ray_dataset(value: object) -> bool:
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def ordered_blocks(dataset: Any) -> tuple[list[Any], list[int]]:
    """A dataset's blocks that have rows, in order, and the number of each one's first row."""
    import ray

    if not ray.is_initialized():  # or Ray would start itself, and ask cloud metadata addresses
        raise HfpadError("Ray is not running in this process. Call ray.init first, and make the dataset after that.")
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    blocks = ordered.to_arrow_refs()
    sizes = np.array(results_of(run(len, block) for block in blocks), np.int64)
    if not sizes.any():
        raise HfpadError("This Ray dataset has no rows.")
    firsts = offsets_of(sizes[sizes > 0])[:-1].tolist()
    return [block for block, size in zip(blocks, sizes, strict=True) if size], firsts


def dataset_of(tables: list[Any], description: str = "") -> Any:
    import ray

    dataset = ray.data.from_arrow_refs(tables)
    dataset.info = datasets.DatasetInfo(description)  # where records go
    return dataset


def run(work: Callable[..., Any], *arguments: Any, results: int = 1) -> Any:
    import ray

    return ray.remote(_guarded).options(num_returns=results).remote(work, results, *arguments)


def results_of(references: Any) -> list[Any]:
    """The first results of some tasks. Of their errors, that of the earliest block is raised, as it was."""
    import ray

    results = []
    for reference in list(references):
        results.append(ray.get(reference))
        if isinstance(results[-1], HfpadError):
            raise results[-1]
    return results


def _guarded(work: Callable[..., Any], results: int, *arguments: Any) -> Any:
    """Bad input is a result. Raised, it would come back wrapped in Ray's own error and traceback."""
    try:
        return work(*arguments)
    except HfpadError as error:
        return error if results == 1 else [error] * results
