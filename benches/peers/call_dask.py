"""A running mean in another process, as a Dask actor, whose calls bypass the scheduler."""

from distributed import Client, LocalCluster

from .running_mean import RunningMean, measure


def main() -> None:
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        actor = client.submit(RunningMean, actor=True).result()
        measure(lambda pair: actor.add(pair).result())


if __name__ == "__main__":
    main()
