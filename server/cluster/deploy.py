"""Start or join Ray, and deploy the replicas. Ray is optional, so it is imported only inside functions."""

import hashlib
import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...model.errors import StartupError
from ..settings import Settings
from .link import ClusterLink
from .replica import Replica

LOCAL_RAY_OPTIONS = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 256 << 20}
QUIET_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def deployed(settings: Settings) -> Iterator[ClusterLink]:
    """Run the replicas for the length of the context: on the Ray at `--ray-address`, or else on one of our own."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    names = application_names(settings)
    with ExitStack() as stack:
        real_home = None
        if not settings.ray_address:
            real_home = str(Path.home())
            stack.enter_context(local_environment())
        stack.enter_context(connected_to_ray(settings.ray_address))
        if settings.ray_address:  # that cluster outlives us
            stack.callback(delete_replicas, names)
        yield ClusterLink(start_replicas(settings, names, real_home), settings.step_timeout)


@contextmanager
def local_environment() -> Iterator[None]:
    """Keep a Ray of our own on loopback, and quiet."""
    with tempfile.TemporaryDirectory(prefix="redpoll-ray-") as home:
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds this.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["PYTHONUSERBASE"] = site.getuserbase()  # or packages under the real home would go missing
        os.environ["HOME"] = home
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, it applies on Linux too
        yield


@contextmanager
def connected_to_ray(address: str | None) -> Iterator[None]:
    try:
        import ray
        import ray.serve
    except ImportError:
        raise StartupError("--replicas needs Ray: install Redpoll with its extra `ray`") from None
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            ray.init("local", logging_level=logging.ERROR, **LOCAL_RAY_OPTIONS)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(f"cannot reach Ray: {str(error).splitlines()[0]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def application_names(settings: Settings) -> list[str]:
    """One for each replica. They are named after this ingress, so that if it restarts it takes over those it left."""
    ingress = f"{socket.gethostname()} {settings.port or os.getpid()}"
    owner = hashlib.sha256(ingress.encode()).hexdigest()[:8]
    return [f"redpoll-{owner}-{index}" for index in range(settings.replicas or 1)]


def start_replicas(settings: Settings, names: list[str], real_home: str | None) -> list[Any]:
    """Return a handle on each. Each is an application of its own, because the ingress chooses among them itself."""
    from ray import serve

    resources = resources_per_replica(settings, num_replicas=len(names))
    threads = settings.threads or max(resources["num_cpus"], 1)
    replica_settings = settings.model_copy(update={"api_key": [], "threads": threads})  # the keys stay with the ingress

    serve.start(proxy_location="Disabled", logging_config=QUIET_LOGGING)
    deployment = serve.deployment(
        Replica,
        max_ongoing_requests=16,  # calls of the relay, not users' requests
        health_check_period_s=2,
        graceful_shutdown_timeout_s=1,
        ray_actor_options=resources,
        logging_config=QUIET_LOGGING,
    )
    targets = [
        serve.RunTarget(deployment.bind(replica_settings, real_home), name=name, route_prefix=None) for name in names
    ]
    return serve.run_many(targets)


def delete_replicas(names: list[str]) -> None:
    from ray import serve

    for name in names:
        serve.delete(name)


def resources_per_replica(settings: Settings, num_replicas: int) -> dict[str, int]:
    """A card each if there are cards, else an equal share of the cores."""
    import ray

    cluster = ray.cluster_resources()
    is_local = not settings.ray_address
    num_gpus = cluster.get("GPU", 0)
    if settings.backend == "cuda" or (num_gpus and settings.backend != "cpu"):
        if is_local and num_gpus < num_replicas:  # a cluster may yet grow
            raise StartupError(f"{num_replicas} replicas need {num_replicas} GPUs, but there are {num_gpus:g}")
        return {"num_gpus": 1, "num_cpus": 0}

    cores_of_largest_node = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
    equal_share = int(min(cluster.get("CPU", 0) // num_replicas, cores_of_largest_node))
    if is_local:
        return {"num_cpus": equal_share}  # 0 with more replicas than cores, so that they all still start
    return {"num_cpus": settings.threads or equal_share or 1}
