"""Run real servers and commands for tests, on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil

DASK = (sys.executable, "-m", "dask")
TERRAFIT = (sys.executable, "-c", "from pipeline.cli import main; main()")
# Fixed settings and small tiles give many short tasks.
SMALL_TILES = {"resolution": 1, "spacing": 1, "smoothing": 0.01, "tension": 0.01, "tile_size": 64}


def format_flags(**settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


@contextmanager
def serve_in_thread(server):
    """Yield the HTTP `server` while it runs in a background thread, and close it on exit."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def start_process(*command, **options):
    """Yield a process that runs `command` in a new process group, and kill the group on exit."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "text": True} | options
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get_listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = (socket for process in processes for socket in process.net_connections())
    return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}
