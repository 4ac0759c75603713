"""Every use of the private parts of `distributed`. A job runs without any of them."""

from typing import Any

from distributed import Client, SpecCluster
from tornado import web


def disable_message_batching(client: Client, cluster: SpecCluster) -> bool:
    """Remove the batching delay of 2 to 10 ms from messages between `client` and an in-process `cluster`.

    Return whether that succeeded. If not, messages keep the default delay.
    """
    try:
        scheduler: Any = cluster.scheduler
        streams: list[Any] = [
            client.scheduler_comm,
            *scheduler.client_comms.values(),
            *scheduler.stream_comms.values(),
        ]
        streams += [worker.batched_stream for worker in cluster.workers.values()]
    except AttributeError:
        return False
    if not all(hasattr(stream, "interval") for stream in streams):
        return False
    for stream in streams:
        stream.interval = 0
    return True


def add_routes(scheduler: Any, routes: list[Any]) -> bool:
    """Make a running `scheduler` serve the Tornado `routes` before its own. Return whether that succeeded."""
    try:
        scheduler.http_application.applications.insert(0, web.Application(routes))
    except AttributeError:
        return False
    return True


def serve_dashboard_on_demand(scheduler: Any) -> str | None:
    """Defer loading Bokeh, which takes a second, until the first request to the dashboard of `scheduler`.

    Return the dashboard's URL, or None if the scheduler's routes are inaccessible.
    """

    class FirstRequestHandler(web.RequestHandler):
        def get(self) -> None:
            from distributed.dashboard.scheduler import connect

            if loader in applications:
                applications.remove(loader)
                connect(routes, server, scheduler)
            self.redirect("/job" if self.request.path == "/" else f"/{self.request.path.lstrip('/')}")

    loader = web.Application([(r"/[\w/-]*", FirstRequestHandler)])
    try:
        routes, server = scheduler.http_application, scheduler.http_server
        applications, address = routes.applications, f"http://{server.address}:{server.port}/status"
        routes.add_application(loader)
    except AttributeError:
        return None
    return address
