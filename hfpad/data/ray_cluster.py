"""Joining or starting a Ray cluster, without the requests that Ray itself would send off this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from hfpad import _compat
from hfpad.errors import HfpadError


@contextlib.contextmanager
def connected(address: str, **options: Any) -> Iterator[None]:
    """Be connected to the cluster at `address`, or to a new one on loopback if that is `"local"`.

    Args:
        options: For `ray.init`.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which means loopback, on any system
        options = {"include_dashboard": False, "resources": {"TPU": 0}, **options}  # A TPU is looked up in metadata.
    import ray

    try:
        with _compat.ray_without_api_server() if address == "local" else contextlib.nullcontext():
            connection = ray.init(address, **options)
        with connection:
            yield
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise HfpadError(f"Ray at {address} failed: {error}") from error
