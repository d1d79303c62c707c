"""Joining or starting a Ray cluster, without the requests that Ray itself would send off this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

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
        with _without_api_server() if address == "local" else contextlib.nullcontext():
            connection = ray.init(address, **options)
        with connection:
            yield
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise HfpadError(f"Ray at {address} failed: {error}") from error


def _without_api_server() -> contextlib.AbstractContextManager[Any]:
    """While in force, a new head node starts no API server.

    With the dashboard off, that process has only the usage report to run, which asks the metadata addresses of three
    clouds even when it is disabled. Ray has no setting that leaves the process out.
    """
    import ray

    node = getattr(getattr(getattr(ray, "_private", None), "node", None), "Node", None)
    if not hasattr(node, "start_api_server"):
        raise HfpadError(
            f"hfpad cannot start Ray {ray.__version__} without its requests to cloud metadata addresses. "
            "Start a cluster yourself, and give its address, as in --ray auto."
        )
    return mock.patch.object(node, "start_api_server")
