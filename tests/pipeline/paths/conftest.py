"""Fixtures for a local S3 server with dummy credentials."""

import os
import sys
import uuid
from urllib.request import Request, urlopen

import pytest

from tests.pipeline.servers import find_free_port, is_listening, start_process, wait_until


@pytest.fixture(scope="module")
def s3_port():
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
        # No test may read this machine's own credentials, or ask for an instance's.
        variables |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        variables |= {"EC2_METADATA_DISABLED": "true", "METADATA_ENDPOINT": endpoint}
        for name, value in variables.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        with start_process(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port):
            wait_until(lambda: is_listening(port))
            urlopen(Request(f"{endpoint}/tests", method="PUT")).close()
            yield port


@pytest.fixture
def prefix():
    return f"s3://tests/{uuid.uuid4().hex}"
