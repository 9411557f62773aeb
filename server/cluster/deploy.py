"""Start or join Ray, and deploy the replicas."""

import hashlib
import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ...model.errors import StartupError
from ..settings import Settings
from .link import ClusterLink
from .replica import Replica


@contextmanager
def local_environment() -> Iterator[None]:
    """Keep a Ray of our own on loopback, and quiet."""
    with tempfile.TemporaryDirectory(prefix="redpoll-ray-") as home:
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds this.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["PYTHONUSERBASE"] = site.getuserbase()
        os.environ["HOME"] = home
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, it applies on Linux too
        yield


@contextmanager
def deployed(settings: Settings) -> Iterator[ClusterLink]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    home = None if settings.ray_address else str(Path.home())
    with local_environment() if home else nullcontext(), deployed_on_ray(settings, home) as link:
        yield link


@contextmanager
def deployed_on_ray(settings: Settings, home: str | None) -> Iterator[ClusterLink]:
    try:
        import ray
        from ray import serve
    except ImportError:
        raise StartupError("--replicas needs Ray: install Redpoll with its extra `ray`") from None
    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 256 << 20}
    try:
        ray.init(settings.ray_address or "local", logging_level=logging.ERROR, **{} if settings.ray_address else local)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(f"cannot reach Ray: {str(error).splitlines()[0]}") from None
    # Named after this ingress, so that one which restarts takes over the replicas that it left behind.
    owner = hashlib.sha256(f"{socket.gethostname()} {settings.port or os.getpid()}".encode()).hexdigest()[:8]
    names = [f"redpoll-{owner}-{index}" for index in range(settings.replicas or 1)]
    try:
        resources = resources_of_one(settings, ray.cluster_resources(), [node["Resources"] for node in ray.nodes()])
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        # One deployment for each replica, because the ingress chooses among them itself.
        deployment = serve.deployment(
            Replica,
            max_ongoing_requests=16,  # calls of the relay, not users' requests
            health_check_period_s=2,
            graceful_shutdown_timeout_s=1,
            ray_actor_options=resources,
            logging_config=quiet,
        )
        given = settings.model_copy(
            update={"api_key": [], "threads": settings.threads or max(resources["num_cpus"], 1)}
        )
        targets = [serve.RunTarget(deployment.bind(given, home), name=name, route_prefix=None) for name in names]
        yield ClusterLink(serve.run_many(targets), settings.step_timeout)
    finally:
        for name in names if settings.ray_address else []:
            serve.delete(name)
        ray.shutdown()


def resources_of_one(settings: Settings, cluster: dict[str, float], nodes: list[dict[str, float]]) -> dict[str, Any]:
    """A card each if there are cards, else an equal share of the cores."""
    count, cards = settings.replicas or 1, cluster.get("GPU", 0)
    if settings.backend == "cuda" or (cards and settings.backend != "cpu"):
        if cards < count and not settings.ray_address:  # a cluster may yet grow
            raise StartupError(f"{count} replicas need {count} GPUs, but there are {cards:g}")
        return {"num_gpus": 1, "num_cpus": 0}
    share = int(min(cluster.get("CPU", 0) // count, max(node.get("CPU", 0) for node in nodes)))
    return {"num_cpus": (settings.threads or share or 1) if settings.ray_address else share}
