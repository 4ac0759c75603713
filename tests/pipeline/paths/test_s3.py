"""Stores and inputs on a local S3 server, with dummy credentials."""

import gzip
import json
import pickle
import subprocess
import sys
import time
from datetime import timedelta
from typing import override
from urllib.request import Request, urlopen

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.paths import s3
from pipeline.paths.locations import get_version, parse_location, read_range, to_zarr_store
from pipeline.paths.outputs import open_draft
from pipeline.runtime.progress import Progress
from pipeline.settings import Settings
from pipeline.store import bucket
from pipeline.store.history import list_state_numbers
from pipeline.store.store import Store, open_files
from pipeline.workflows.ingest import ingest_survey
from tests.pipeline.paths.support import FIT_FLAGS, POINTS
from tests.pipeline.s3_proxy import start_proxy
from tests.pipeline.servers import (
    wait_until,
)
from tests.pipeline.support import (
    compute_waves,
    invoke_cli,
    read_heights,
    read_points,
    run_cli,
    sample_randomly,
    write_las,
    write_npy,
    write_text,
)

pytestmark = pytest.mark.usefixtures("s3_port")


@pytest.fixture
def proxy(s3_port, monkeypatch):
    with start_proxy(s3_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy


def upload(path, prefix):
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            open_files(prefix).write_bytes(str(file.relative_to(path.parent)), file.read_bytes())
    return f"{prefix}/{path.name}"


def test_s3_store_matches_local_store(prefix, tmp_path):
    first_path = write_las(tmp_path / "a.laz", POINTS)
    update_path = write_las(
        tmp_path / "b.las", sample_randomly(compute_waves, 400, 20, 0.03, 1) + np.array([0, 0, 2])
    )
    heights = []
    for store, to_input in (
        (tmp_path / "store", lambda path: path),
        (f"{prefix}/store", lambda local_path: upload(local_path, prefix)),
    ):
        output = ("-o", tmp_path / "a.tif", "--overwrite")
        run_cli("run", to_input(first_path), "--store", store, *output, *FIT_FLAGS)
        heights.append(read_heights(tmp_path / "a.tif"))
        run_cli("update", store, to_input(update_path), "--method", "shards")
        run_cli("grid", store, *output)
        heights.append(read_heights(tmp_path / "a.tif"))
        run_cli("withdraw", store, "b")
        run_cli("fit", store)
        heights.append(terrafit.open(store).to_xarray().elevation.values)
    assert np.nanmax(heights[1] - heights[0]) > 1.5
    assert_allclose(heights[3:], heights[:3], rtol=0, atol=0.001)
    assert not {"lock", "pending", "scratch"} & set(open_files(store).list_names(""))
    survey = Store.open(store).manifest.surveys[0]
    assert (
        zarr.open(to_zarr_store(parse_location(f"{store}/surveys/{survey.id}/sample")), mode="r").shape[1]
        == 3
    )


def test_each_input_format_is_read_from_s3(prefix, tmp_path):
    text = write_text(tmp_path / "a.csv", POINTS)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.read_bytes()))
    pd.DataFrame(POINTS, columns=list("xyz")).to_parquet(tmp_path / "a.parquet", row_group_size=1000)
    zarr.create_array(tmp_path / "a.zarr", data=POINTS, chunks=(2000, 3))
    write_npy(tmp_path / "columns.npy", np.asfortranarray(POINTS))
    write_las(tmp_path / "a.las", POINTS)
    run_cli("run", write_npy(tmp_path / "a.npy", POINTS), "-o", tmp_path / "a.tif", *FIT_FLAGS)
    for path in tmp_path.iterdir():
        assert_array_equal(
            read_points(upload(path, prefix), chunk_size=2500), read_points(path, chunk_size=2500)
        )
    assert len(read_points(f"{prefix}/*.npy")) == 2 * len(POINTS)
    assert len(read_points(prefix)) == 7 * len(POINTS)


def test_a_stopped_ingest_resumes(prefix, tmp_path):
    class InterruptingProgress(Progress):
        @override
        def track(self, stage, finished, total):
            for item in finished:
                if stage == "sort":
                    finished.throw(KeyboardInterrupt)
                yield item

    survey, store = upload(write_npy(tmp_path / "a.npy", POINTS), prefix), f"{prefix}/store"
    with pytest.raises(KeyboardInterrupt):
        ingest_survey(store, survey, None, Settings(chunk_size=1000), InterruptingProgress())
    cli_output = run_cli("ingest", store, survey, "--chunk-size", 1000)
    assert "6 of 6 chunks are already read" in cli_output and "6,000 used" in cli_output


def test_one_writer_at_a_time(prefix, monkeypatch):
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 0.05)
    with Store.open_for_writing(open_files(prefix)) as first:
        second = Store(open_files(prefix))
        with (
            pytest.raises(terrafit.TerrafitError, match="Another job is writing"),
            Store.open_for_writing(second.files),
        ):
            pass
        first.commit(first.manifest)
        with pytest.raises(terrafit.TerrafitError, match="Another job changed"):
            second.commit(second.manifest)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.2)
    first.files.write_bytes("lock", b"of a job that was killed")
    with Store.open_for_writing(open_files(prefix)) as third:
        third.commit(third.manifest)
    assert list_state_numbers(third.files) == [1, 2]


@pytest.mark.parametrize("error_status", [500, 400], ids=["retried", "not retried"])
def test_commit_succeeds_if_stored_despite_error_response(prefix, proxy, error_status):
    proxy.fail_after_storing("manifests/1.json", "If-None-Match", error_status)
    with Store.open_for_writing(open_files(prefix)) as store:
        store.commit(store.manifest)
    assert len(proxy.failed_paths) == 1 and list_state_numbers(store.files) == [1]


def test_lease_is_acquired_if_stored_despite_error_response(prefix, proxy, monkeypatch):
    # A writer that misidentified its lock as foreign would wait for it to expire, and then replace it.
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 4)
    proxy.fail_after_storing("/lock", "If-None-Match")
    with open_files(prefix).acquire_lock():
        assert [method for method, _ in proxy.requests].count("PUT") == 2
    assert len(proxy.failed_paths) == 1 and not open_files(prefix).exists("lock")


@pytest.mark.parametrize("can_read_back", [True, False])
def test_lease_survives_error_response_to_renewal(prefix, proxy, monkeypatch, can_read_back):
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 3)
    with Store.open_for_writing(open_files(prefix)) as store:
        if can_read_back:
            proxy.fail_after_storing("/lock", "If-Match")
        else:
            proxy.fault = lambda _request, _status: 400
        wait_until(lambda: len(proxy.failed_paths) >= 2)
        proxy.fault = lambda _request, _status: None
        with (
            pytest.raises(terrafit.TerrafitError, match="Another job is writing"),
            open_files(prefix).acquire_lock(),
        ):
            pass
        store.commit(store.manifest)
    assert list_state_numbers(store.files) == [1] and not store.files.exists("lock")


@pytest.mark.parametrize("has_detected_loss", [False, True])
def test_a_writer_that_has_lost_its_lease_stops(prefix, proxy, monkeypatch, has_detected_loss):
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 0.05 if has_detected_loss else 600)
    other = open_files(prefix)
    with Store.open_for_writing(open_files(prefix)) as store:
        worker_files = pickle.loads(pickle.dumps(store.files))
        other.write_bytes("lock", b"of the new holder")
        other.write_bytes("scratch/part", b"its work")
        if has_detected_loss:
            wait_until(
                lambda: any(method == "GET" and path.endswith("/lock") for method, path in proxy.requests)
            )
        with pytest.raises(terrafit.TerrafitError, match="lost its lock"):
            store.commit(store.manifest)
        for files in (store.files, worker_files):
            with pytest.raises(terrafit.TerrafitError, match="lost its lock"):
                files.write_bytes("tiles/late", b"x")
            with pytest.raises(terrafit.TerrafitError, match="lost its lock"):
                files.publish("scratch", "tiles")
    assert other.list_names("") == ["lock", "scratch"]
    assert other.read_bytes("lock") == b"of the new holder"


@pytest.mark.parametrize("name", ["a.bin", "a b%20#c?.bin", "höhe.bin", "a::b.bin"])
def test_url_is_not_cached_and_survives_pickling(prefix, name):
    files, url = open_files(prefix), parse_location(f"{prefix}/{name}")
    assert not url.exists() and files.list_names("") == []
    files.write_bytes(name, b"0123456789")
    before, copy = get_version(url), pickle.loads(pickle.dumps(url))
    assert {copy} == {url} == set(parse_location(prefix).iterdir()) and str(copy) == f"{prefix}/{name}"
    assert [read_range(copy, start, 4) for start in (2, 8, 10, 20)] == [b"2345", b"89", b"", b""]
    files.write_bytes(name, b"9876543210")
    assert get_version(url) != before and url.read_bytes() == b"9876543210"
    assert not fsspec.registry.get("s3")


def test_glob_patterns_match_as_on_disk(prefix):
    for name in ("a.las", "b.txt", "x/c.las", "x/y/d.las"):
        open_files(prefix).write_bytes(name, b"x")
    for pattern, expected in {"*.las": "a", "**.las": "a", "*/?.las": "c", "**/*.las": "acd"}.items():
        assert [url.stem for url in parse_location(f"{prefix}/{pattern}").expand_glob()] == list(expected)


def test_a_refused_request_is_an_error_that_names_the_url(prefix, proxy):
    url = parse_location(f"{prefix}/a.bin")
    open_files(prefix).write_bytes("a.bin", b"x")
    with url.open("rb") as file:
        proxy.fault = lambda _request, _status: 403
        for action in (url.exists, url.is_file, url.is_dir, url.stat, url.read_bytes, file.read):
            with pytest.raises(ConnectionError, match=f"{prefix}/a.bin"):
                action()
    with pytest.raises(ConnectionError, match=prefix):
        parse_location(f"{prefix}/*.bin").expand_glob()


@pytest.fixture
def signatures(prefix, proxy, tmp_path):
    """Upload a.npy, and record the Authorization header of each request for it."""
    upload(write_npy(tmp_path / "a.npy", POINTS), prefix)
    headers = set()
    proxy.fault = lambda request, _status: (
        headers.add(request.headers["Authorization"]) if request.path.endswith("a.npy") else None
    )
    return headers


@pytest.mark.parametrize("is_temporary", [False, True])
def test_profile_provides_credentials(prefix, signatures, monkeypatch, tmp_path, is_temporary):
    keys = "aws_access_key_id = FIELD\naws_secret_access_key = x"
    if is_temporary:
        credentials = {"AccessKeyId": "FIELD", "SecretAccessKey": "x", "Expiration": "2999-01-01T00:00:00Z"}
        (tmp_path / "keys").write_text(json.dumps(credentials | {"Version": 1}))
        keys = f"credential_process = cat {tmp_path / 'keys'}"
    (tmp_path / "config").write_text(f"[profile field]\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "field")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_array_equal(read_points(f"{prefix}/a.npy"), POINTS)
    assert signatures and all("Credential=FIELD/" in header for header in signatures)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(ConnectionError, match=r"absent.*AWS_PROFILE"):
        read_points(f"{prefix}/a.npy")


@pytest.mark.parametrize("has_services", [False, True])
def test_profile_provides_endpoint(s3_port, prefix, monkeypatch, tmp_path, has_services):
    open_files(prefix).write_bytes("a.bin", b"0123")
    with start_proxy(s3_port) as general, start_proxy(s3_port) as specific:
        general_url, specific_url = (f"http://127.0.0.1:{proxy.server_port}" for proxy in (general, specific))
        (tmp_path / "config").write_text(
            f"[services local]\ns3 =\n  endpoint_url = {specific_url}\n"
            f"[default]\nendpoint_url = {general_url}\n{'services = local' * has_services}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        # If the profile were ignored, the request would end at this loopback proxy and not at AWS.
        monkeypatch.setenv("HTTPS_PROXY", general_url)
        monkeypatch.setenv("https_proxy", general_url)
        assert parse_location(f"{prefix}/a.bin").read_bytes() == b"0123"
    assert (bool(specific.requests), bool(general.requests)) == (has_services, not has_services)


@pytest.mark.parametrize(("max_part_count", "expected_count"), [(2, 2), (10_000, 4)])
def test_an_upload_stays_within_the_part_limit(prefix, proxy, monkeypatch, max_part_count, expected_count):
    monkeypatch.setattr(s3, "MAX_PART_COUNT", max_part_count)
    content = np.random.default_rng(0).bytes((16 << 20) + 1)
    with open_draft(url := parse_location(f"{prefix}/a.bin")) as draft:
        draft.write_bytes(content)
    assert sum("partNumber=" in path for _, path in proxy.requests) == expected_count
    assert url.read_bytes() == content


def test_a_request_that_times_out_is_retried(prefix, proxy, monkeypatch):
    # Both limits are scaled alike, so that the timeout is 1 s. 180 s is obstore's default.
    scale = s3.TIMEOUT / timedelta(seconds=1)
    retry_timeout = s3.RETRIES.get("retry_timeout", timedelta(seconds=180)) / scale
    monkeypatch.setattr(s3, "RETRIES", s3.RETRIES | {"retry_timeout": retry_timeout})
    monkeypatch.setattr(s3, "TIMEOUT", s3.TIMEOUT / scale)
    open_files(prefix).write_bytes("a.bin", b"0123")
    proxy.requests.clear()
    proxy.fault = lambda _request, _status: time.sleep(2) if len(proxy.requests) == 1 else None
    assert parse_location(f"{prefix}/a.bin").read_bytes() == b"0123"
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("has_keys", [False, True])
def test_public_bucket_is_read_unsigned(s3_port, prefix, signatures, monkeypatch, has_keys):
    url = f"http://127.0.0.1:{s3_port}/{prefix.removeprefix('s3://')}/a.npy?acl"
    headers = {"x-amz-acl": "public-read", "Authorization": "AWS x:x"}
    urlopen(Request(url, method="PUT", headers=headers)).close()
    if has_keys:
        monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_array_equal(read_points(f"{prefix}/a.npy"), POINTS)
    assert signatures == {None}


def test_key_is_read_without_list_permission(prefix, proxy, tmp_path):
    run_cli("run", write_las(tmp_path / "a.laz", POINTS), "-o", tmp_path / "a.tif", *FIT_FLAGS)
    urls = [upload(tmp_path / name, prefix) for name in ("a.laz", "a.tif")]
    # Without list permission, S3 also returns 403 for a missing key.
    proxy.fault = lambda request, status: 403 if "list-type" in request.path or status == 404 else None
    for index, url in enumerate(urls):
        run_cli("ingest", tmp_path / f"store{index}", url)


def test_bucket_in_another_region_is_read(s3_port, proxy, tmp_path, monkeypatch):
    constraint = "<LocationConstraint>eu-west-2</LocationConstraint>"
    body = f"<CreateBucketConfiguration>{constraint}</CreateBucketConfiguration>"
    headers = {"Content-Type": "text/xml"}
    urlopen(Request(f"http://127.0.0.1:{s3_port}/london", body.encode(), headers, method="PUT")).close()
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    proxy.fault = lambda request, _status: (
        301 if "us-west-2" in request.headers.get("Authorization", "") else None
    )
    assert_array_equal(read_points(upload(write_npy(tmp_path / "a.npy", POINTS), "s3://london/a")), POINTS)


def test_a_local_path_imports_no_library_for_urls():
    code = (
        "import sys, pipeline.cli.app, pipeline.store.store as store; store.open_files('a').exists('b');"
        "print(*{'upath', 'obstore', 'fsspec', 'botocore'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_missing_paths_and_non_stores_are_rejected(prefix, tmp_path):
    survey = upload(path := write_npy(tmp_path / "a.npy", POINTS), prefix)
    assert "overlaps the input" in invoke_cli("ingest", prefix, survey).stderr
    assert "is not a terrafit store" in invoke_cli("ingest", prefix, path).stderr
    assert open_files(prefix).list_names("") == ["a.npy"]
    assert f"no file {prefix}/b.las" in invoke_cli("ingest", tmp_path / "store", f"{prefix}/b.las").stderr
    assert "s3://absent/store" in invoke_cli("info", "s3://absent/store").stderr
