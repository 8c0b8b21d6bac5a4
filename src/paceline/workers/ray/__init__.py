"""Workers as Ray actors. Nothing else in Paceline imports Ray."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from paceline.config import Config, Settings
from paceline.workers.host import Host, pickled
from paceline.workers.ray.cluster import check_room, connection
from paceline.workers.ray.host import RayHostFactory
from paceline.workers.worker import WorkerSpec


@contextmanager
def placement(worker_spec: WorkerSpec, config: Settings, workers: int) -> Iterator[Callable[[], Host]]:
    """Join or start the cluster that `config.ray` names, and yield a function that places a worker on it."""
    assert config.ray
    content = pickled(worker_spec)
    with connection(config.ray, workers):
        check_room(workers, config.worker_cpus, config.worker_gpus)
        needs_all = len(set(map(id, worker_spec.env_factory.factories))) > 1
        with closing(RayHostFactory(content, config, workers, needs_all)) as factory:
            yield factory.make_host
