"""The private APIs of distributed and dask-jobqueue exist, and jobs also run without them."""

from contextlib import ExitStack
from types import SimpleNamespace
from urllib.request import urlopen

import dask_jobqueue.local
from distributed.deploy import spec
from distributed.http.routing import RoutingApplication

from pipeline.runtime import cluster, distributed_internals
from pipeline.runtime.engine import Engine
from pipeline.runtime.jobqueue_internals import close_key_files, make_error_capture_options
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from tests.pipeline.servers import find_free_port


class MessageRecorder(Progress):
    def __init__(self):
        self.messages = []

    def log_message(self, message):
        self.messages.append(message)


def test_batching_is_disabled_and_dashboard_starts_on_first_request():
    progress = MessageRecorder()
    with Engine.start(Settings(), progress) as engine:
        assert engine.client.scheduler_comm.interval == 0
        with urlopen(progress.messages[0].removeprefix("dashboard: ").replace("/job", "/status")) as page:
            assert b"status-workers" in page.read()


def test_a_job_runs_without_distributeds_streams_and_routes(monkeypatch):
    stub = SimpleNamespace(scheduler=object())
    monkeypatch.setattr(
        cluster,
        "disable_message_batching",
        lambda client, _: distributed_internals.disable_message_batching(client, stub),
    )
    monkeypatch.setattr(
        cluster,
        "serve_dashboard_on_demand",
        lambda _: distributed_internals.serve_dashboard_on_demand(
            SimpleNamespace(http_application=RoutingApplication())
        ),
    )
    progress, port = MessageRecorder(), find_free_port()
    with Engine.start(Settings(), progress) as engine:
        assert engine.client.scheduler_comm.interval > 0
        assert engine.map("abs", abs, [-1]) == [1]
    assert progress.messages == []
    with Engine.start(Settings(dashboard=str(port)), progress):
        assert progress.messages == [f"dashboard: http://127.0.0.1:{port}/job"]


def make_local_queue_settings():
    table = {"kind": "local", "cores": 1, "memory": "2GB", "nanny": False}
    loopback = {"scheduler_options": {"host": "127.0.0.1"}, "worker_extra_args": ["--host", "127.0.0.1"]}
    return Settings.load(cluster=table | loopback)


def test_a_queue_starts_workers_without_jobqueues_attributes(monkeypatch, tmp_path):
    assert "job_cls" in make_error_capture_options(dask_jobqueue.local.LocalCluster, [])
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(spec, "ProcessInterface")
    assert (
        make_error_capture_options(dask_jobqueue.local.LocalCluster, [])
        == make_error_capture_options(object, [])
        == {}
    )
    with Engine.start(make_local_queue_settings(), SILENT) as engine:
        assert engine.map("abs", abs, [-1]) == [1]


def test_only_key_files_are_closed(tmp_path):
    with (tmp_path / "key").open("w") as key, (tmp_path / "log").open("w") as log:
        with ExitStack() as stack:
            close_key_files(SimpleNamespace(_job_tls_key=key, _job_kwargs={}, log=log), stack)
        assert key.closed and not log.closed
