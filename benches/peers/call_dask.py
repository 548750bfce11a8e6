"""A running mean in another process, as a Dask actor, whose calls bypass the scheduler."""

from .dask_cluster import on_loopback
from .running_mean import RunningMean, measure


def main() -> None:
    with on_loopback(1) as client:
        actor = client.submit(RunningMean, actor=True).result()
        measure(lambda pair: actor.add(pair).result())


if __name__ == "__main__":
    main()
