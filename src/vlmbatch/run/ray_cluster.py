"""Joining a Ray cluster or starting one, and how many workers it has room for."""

import importlib.util
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from unittest.mock import patch

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.options import Device


def prepare_import(address: str) -> None:
    """Call this before Ray is imported."""
    if importlib.util.find_spec("ray") is None:
        raise VlmbatchError("--ray needs Ray; install it with: pip install 'vlmbatch[ray]'")
    if address == "local":
        # Ray reads these as it is imported. The second keeps it on loopback, on Linux too.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@contextmanager
def connected(address: str) -> Iterator[list[dict[str, float]]]:
    """Gives the resources of each live node."""
    import ray
    from ray.exceptions import RayError

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        try:
            _init(address)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            verb = "start Ray" if address == "local" else f"reach Ray at {address}"
            raise VlmbatchError(f"Cannot {verb}: {describe(error)}.") from error
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would exit without saving
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    finally:
        ray.shutdown()


def _init(address: str) -> None:
    import ray

    debug = logging.getLogger("vlmbatch").isEnabledFor(logging.DEBUG)
    level = logging.INFO if debug else logging.ERROR
    if address != "local":
        ray.init(address, logging_level=level, log_to_driver=debug)
        return
    # Without a dashboard, this server only gathers usage statistics. Even with those off, it asks the
    # cloud providers' metadata addresses where it runs, and Ray has no option that leaves it out.
    with patch("ray._private.services.start_api_server", return_value=(None, None)):
        ray.init(
            "local",
            num_cpus=machine.cores(),
            include_dashboard=False,
            logging_level=level,
            log_to_driver=debug,
        )


def worker_shapes(
    nodes: list[dict[str, float]], device: Device, workers: int | None
) -> list[dict[str, float]]:
    """What each worker reserves, from each node's resources: a GPU if there are any, else a node's cores."""
    on_gpus = device != "cpu" and any(node.get("GPU") for node in nodes)
    resource = "GPU" if on_gpus or device == "gpu" else "CPU"
    nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    if not nodes:
        raise VlmbatchError(f"The Ray cluster has no node with a {resource}.")
    places = [at for at, node in enumerate(nodes) for _ in range(int(node["GPU"]) if on_gpus else 1)]
    places = list(islice(cycle(places), workers or len(places)))
    shapes = []
    for at in places:
        shape = {"num_cpus": _share(nodes[at].get("CPU", 0), places.count(at))}
        shapes.append(
            shape | ({"num_gpus": min(1, _share(nodes[at]["GPU"], places.count(at)))} if on_gpus else {})
        )
    return shapes


def _share(amount: float, among: int) -> float:
    """Ray takes whole numbers, or fractions of one."""
    return amount // among if amount >= among else int(100 * amount / among) / 100
