"""Simulated hosts on one machine: each has a network namespace and a private disk, and they share a bridge.

All of this runs inside the namespaces of `UNSHARE_COMMAND`, which have no link to the machine's network. The
kernel removes them, with every process and mount in them, when their first process or the test that started
it exits.
"""

import json
import os
import socket
import subprocess
from pathlib import Path

import trustme

from tests.pipeline.servers import wait_until

UNSHARE_COMMAND = ("setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--mount", "--pid", "--fork")
UNSHARE_COMMAND += ("--kill-child", "--mount-proc")
HOST_NAMES = ("client", "scheduler", "minio", "worker-1", "worker-2", "worker-3")
ADDRESSES = {name: f"10.77.0.{index}" for index, name in enumerate(HOST_NAMES, 1)}
SCHEDULER_PORT, MINIO_PORT = 8786, 9000


def run_command(*command):
    """Run `command`, and raise if it fails or takes more than 30 s."""
    subprocess.run(list(map(str, command)), check=True, timeout=30)


def create_hosts(disk_directory):
    """Create the hosts and their links. This process becomes the client, with a private `disk_directory`."""
    if os.getpid() != 1:
        raise RuntimeError("This changes the network and the mounts, so it must run under UNSHARE_COMMAND.")
    Path("/run/netns").mkdir(exist_ok=True)
    run_command("mount", "-t", "tmpfs", "none", "/run/netns")
    run_command("mount", "-t", "tmpfs", "none", disk_directory)
    os.chdir(disk_directory)
    run_command("ip", "link", "add", "name", "switch", "type", "bridge")
    run_command("ip", "address", "add", f"{ADDRESSES['client']}/24", "dev", "switch")
    for link in ("lo", "switch"):
        run_command("ip", "link", "set", "dev", link, "up")
    for host in HOST_NAMES[1:]:
        run_command("ip", "netns", "add", host)
        run_command("ip", "link", "add", "name", host, "type", "veth", "peer", "name", "eth0", "netns", host)
        run_command("ip", "link", "set", "dev", host, "master", "switch", "up")
        run_command("ip", "-n", host, "address", "add", f"{ADDRESSES[host]}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            run_command("ip", "-n", host, "link", "set", "dev", link, "up")


def start_process(host, disk_directory, log_directory, *command):
    """Start `command` on `host`. `ip netns exec` unshares the mounts, so its `disk_directory` is private."""
    script = 'mount -t tmpfs none "$0" && cd "$0" && exec "$@"'
    with (log_directory / f"{host}.log").open("w") as log:
        prefix = ["ip", "netns", "exec", host, "sh", "-c", script, disk_directory]
        return subprocess.Popen(list(map(str, [*prefix, *command])), stdout=log, stderr=log)


def disconnect_host(host):
    """Drop every packet to and from `host`, without closing any connection."""
    run_command("ip", "link", "set", "dev", host, "nomaster")


def wait_for_port(host, port, process):
    """Wait until `port` on `host` accepts connections, and fail if the server's `process` exits."""

    def is_open():
        assert process.poll() is None, f"the server on {host} ended"
        with socket.socket() as probe:
            return probe.connect_ex((ADDRESSES[host], port)) == 0

    wait_until(is_open)


def make_environment(key_directory, disk_directory):
    """Write certificates to `key_directory`, and return environment variables that name only these hosts."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(authority_file := key_directory / "authority.pem")
    certificate = authority.issue_cert(*ADDRESSES.values())
    # MinIO requires these file names.
    certificate.cert_chain_pems[0].write_to_path(key_directory / "public.crt")
    certificate.private_key_pem.write_to_path(key_directory / "private.key")
    key_pair = {"cert": str(key_directory / "public.crt"), "key": str(key_directory / "private.key")}
    tls = {"ca-file": str(authority_file), "client": key_pair, "scheduler": key_pair, "worker": key_pair}
    # Dask detects a dead link after 30 s by default, and after 11 s at the earliest. These timeouts do not
    # drop a busy host.
    comm = {"require-encryption": True, "tls": tls, "timeouts": {"tcp": "12s", "connect": "15s"}}
    (key_directory / "dask.json").write_text(json.dumps({"distributed": {"comm": comm}}))
    endpoint, user, password = f"https://{ADDRESSES['minio']}:{MINIO_PORT}", "terrafit", "only-for-tests"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("AWS_", "MINIO_", "DASK_")) or name.lower().endswith("_proxy"))
    }
    return inherited | {
        "TMPDIR": str(disk_directory),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "DASK_CONFIG": str(key_directory / "dask.json"),
        "SSL_CERT_FILE": str(authority_file),
        "AWS_CA_BUNDLE": str(authority_file),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
