"""`--ray`: the model runs in Ray actors. Inputs, order, resume and the output stay with this process."""

import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vlmbatch.errors import VlmbatchError
from vlmbatch.options import ModelOptions

if TYPE_CHECKING:
    from vlmbatch.cluster.session import ClusterSession


def open_cluster(
    address: str, workers: int | None, load: Callable[[ModelOptions], Any], options: ModelOptions
) -> "ClusterSession":
    """`load` makes a worker's Session."""
    if importlib.util.find_spec("ray") is None:
        raise VlmbatchError("--ray needs Ray; install it with: pip install 'vlmbatch[ray]'")
    if address == "local":
        # Ray reads these as it is imported. The second keeps it on loopback, on Linux too.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

    from vlmbatch.cluster.session import ClusterSession

    return ClusterSession(address, workers, load, options)
