"""Inputs and outputs in object stores, which the tests start on loopback."""

import gzip
import itertools
import json
import pickle
import random
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from moto.server import ThreadedMotoServer

from rayform.jobs.files.filesystems import locate
from rayform.jobs.sources.source import Source
from rayform.jobs.store.directory import Store
from tests.jobs.files.servers import CUT_SHORT, RESET, Gcs, flaky_proxy, once


@pytest.fixture(autouse=True)
def no_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def moto_port():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(moto_port):
    """A proxy before S3. Its `uri(path)` is in a bucket that the tests share."""
    with flaky_proxy(moto_port) as proxy:
        options = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{proxy.server_port}"
        proxy.uri = lambda path, user="key:hush": f"s3://{user}@bucket/{path}{options}"
        locate(proxy.uri("") + "&allow_bucket_creation=true")[0].create_dir("bucket")
        yield proxy


@pytest.fixture
def gcs():
    with closing(Gcs()) as server:
        yield server


def put(store, key, content):
    with locate(store.uri(""))[0].open_output_stream(f"bucket/{key}", compression=None) as stream:
        stream.write(content)


def ids(uri):
    source = pickle.loads(pickle.dumps(Source(uri)))  # As it travels to the actor that reads it.
    return next(source.read([range(source.rows)]))["id"].to_pylist()


def write_and_move(uri):
    filesystem, path = pickle.loads(pickle.dumps(locate(uri)))
    pq.write_table(pa.table({"id": [1, 2]}), f"{path}.tmp", filesystem=filesystem)
    filesystem.move(f"{path}.tmp", path)


@pytest.mark.parametrize("faults", [[503, 500, 503], [RESET, 502, 504]], ids=str)
def test_s3_outlasts_three_faults_of_every_request(s3, faults):
    turns = itertools.cycle([*faults, None])
    s3.fault = lambda method, path: next(turns)
    filesystem, path = pickle.loads(pickle.dumps(locate(s3.uri(f"flaky-{faults[0]}"))))
    with filesystem.open_output_stream(path) as stream:
        stream.write(b"whole")
    with filesystem.open_input_stream(path) as stream:
        assert stream.read() == b"whole"


def test_s3_outlasts_another_vendors_name_for_throttling(s3):
    seen = set()
    s3.fault = lambda *request: None if request in seen else seen.add(request) or 429
    write_and_move(s3.uri("vendor/a.parquet"))
    assert ids(s3.uri("vendor/a.parquet")) == [1, 2]
    assert {method for method, _ in seen} == {"HEAD", "GET", "PUT", "DELETE"}


def test_s3_gives_up_in_the_end(s3, monkeypatch):
    monkeypatch.setattr("rayform.jobs.files.s3.RETRY_SECONDS", 0.2)
    s3.fault = lambda method, path: 429
    with pytest.raises(OSError, match="429"):
        put(s3, "never", b"lost")


def test_s3_never_runs_out_of_retries(s3):
    turns = itertools.cycle([503, None])
    s3.fault = lambda method, path: next(turns)
    write_and_move(s3.uri("steady/a.parquet"))
    assert ids(s3.uri("steady/a.parquet")) == [1, 2]
    filesystem, path = locate(s3.uri("steady/a.parquet"))
    assert all(filesystem.get_file_info(path).is_file for _ in range(110))


def test_a_refusal_is_not_retried(s3):
    s3.fault, s3.requests = lambda method, path: 403, []
    with pytest.raises(ValueError, match=r"cannot read the input s3://bucket/a\.parquet"):
        Source(s3.uri("a.parquet"))
    assert len(s3.requests) == 1


def test_gcs_outlasts_a_fault_of_each_kind_of_request(gcs):
    gcs.plan_faults({"POST /upload": 429, "PUT": 503, "DELETE": RESET, "GET": 500})
    write_and_move(gcs.uri("a b.parquet"))
    assert ids(gcs.uri("a b.parquet")) == [1, 2]
    assert not gcs.plan_faults({})


def test_gcs_gives_up_in_a_minute_unless_told_otherwise(gcs):
    def seconds(uri):
        return locate(uri)[0].__reduce__()[1][0]["retry_time_limit"].total_seconds()

    assert (seconds(gcs.uri("a")), seconds(gcs.uri("a") + "&retry_limit_seconds=7")) == (60, 7)


def test_a_download_that_is_cut_short_loses_and_doubles_no_row(s3, gcs):
    sources, faults = [], {"GET": CUT_SHORT}
    for store in (s3, gcs):
        put(store, "cut.jsonl", "".join(f'{{"id": {number}}}\n' for number in range(9000)).encode())
        sources.append(Source(store.uri("cut.jsonl")))
    s3.fault = once(faults)
    gcs.plan_faults({"alt=media": CUT_SHORT})
    for source in sources:
        assert next(source.read([range(9000)]))["id"].to_pylist() == list(range(9000))
    assert faults == gcs.plan_faults({}) == {}


def test_an_upload_in_parts_outlasts_a_fault_at_each_step(s3):
    content, faults = random.Random(0).randbytes(11 * 2**20), {"?uploads": 503, "PUT": RESET, "?uploadId": 503}
    s3.fault = once(faults)
    put(s3, "parts", content)
    assert not faults
    assert locate(s3.uri(""))[0].open_input_stream("bucket/parts").read() == content


def test_an_upload_that_loses_a_part_leaves_no_object(s3):
    s3.fault = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        put(s3, "torn/part", bytes(21 * 2**20))
    assert not Store(s3.uri("torn")).has("part")


COMMIT_AND_PRINT_GROWTH = """
import os, pathlib, re, sys
from rayform.jobs.store.directory import Store

def peak_mib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) // 1024

store, block = Store(sys.argv[1]), os.urandom(2**20)
store.commit("small", block, lambda: None)
before = peak_mib()
store.commit("large", lambda stream: [stream.write(block) for _ in range(int(sys.argv[2]))], lambda: None)
print(peak_mib() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_an_upload_is_not_held_in_memory(s3, moto_port):
    uri = s3.uri("streamed").replace(f":{s3.server_port}", f":{moto_port}")
    growth = subprocess.check_output([sys.executable, "-c", COMMIT_AND_PRINT_GROWTH, uri, "128"])
    assert int(growth) < 110
    assert Store(uri).listing()["large"].size == 128 * 2**20


def test_a_file_that_s3_cannot_copy_in_one_request_commits(s3, monkeypatch):
    monkeypatch.setattr("rayform.jobs.files.s3.MAX_COPY_BYTES", 1000)
    store, content = Store(s3.uri("huge")), random.Random(0).randbytes(1001)
    s3.refuses_copies = True
    store.commit("part", content, lambda: None)
    assert (list(store.listing()), store.read("part")) == (["part"], content)

    def taken_over():
        store.delete(next(name for name in store.listing() if name != "part"))

    with pytest.raises(OSError, match="cannot write part"):
        store.commit("part", content[::-1], taken_over)
    assert store.read("part") == content


@pytest.mark.parametrize("name", ["large.jsonl", "large.jsonl.gz"])
def test_json_lines_come_in_large_requests(s3, name):
    generator = random.Random(0)
    content = "".join(json.dumps({"id": n, "text": generator.randbytes(500).hex()}) + "\n" for n in range(1000))
    put(s3, name, gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    s3.requests = []
    assert ids(s3.uri(name)) == list(range(1000))
    assert Counter(method for method, _ in s3.requests)["GET"] <= 3  # The file's end, the scan and the read.


def test_a_path_means_what_it_says(s3):
    keys = ["odd/my data/a1.jsonl", "odd/my data/a2.jsonl", "odd/my data/a10.jsonl", "odd/é #1 100%+@/b.jsonl"]
    for number, key in enumerate(keys):
        put(s3, key, f'{{"id": {number}}}'.encode())
    for path, expected in {
        "odd/my data/a?.jsonl": [0, 1],
        "odd/my%20data/a[2-9].jsonl": [1],
        "odd/my data/a10.json?": [2],
        "odd/é #1 100%+@": [3],
    }.items():
        assert ids(s3.uri(path)) == expected


def test_a_delta_table_in_a_bucket(s3, tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1, 2], "shop": ["a", "b"]}), partition_by=["shop"])
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        put(s3, f"delta/{file.relative_to(tmp_path)}", file.read_bytes())
    assert ids(s3.uri("delta")) == [1, 2]


def test_a_prefix_with_no_objects_is_an_empty_folder(s3):
    for path in ("inbox", "inbox/", "inbox/*.jsonl"):
        assert Source(s3.uri(path), may_be_empty=True).rows == 0
    for uri in (s3.uri("inbox/a.jsonl"), s3.uri("inbox").replace("@bucket", "@other")):
        with pytest.raises(ValueError, match="found no"):
            Source(uri, may_be_empty=True)


def test_a_table_is_refused_in_a_bucket_and_a_forbidden_parent_is_no_obstacle(s3):
    for key in ("lake/t/.hoodie/hoodie.properties", "lake/t/p=1/a.jsonl", "lake/u/p=1/a.jsonl"):
        put(s3, key, b'{"id": 1}')
    with pytest.raises(ValueError, match="bucket/lake/t is a Hudi table"):
        Source(s3.uri("lake/t/p=1/*"))
    s3.fault = lambda method, path: None if "p=1" in path.replace("%3D", "=") else 403
    assert ids(s3.uri("lake/u/p=1")) == [1]


@pytest.mark.parametrize("password", ["hu/sh+", "12/hush", "hu@sh", "hu?sh=#", "hu%2Fsh"])
def test_a_password_may_be_pasted_as_it_is(s3, password):
    filesystem, path = locate(s3.uri("a@b", f"key:{password}"))
    assert path == "bucket/a@b"
    assert filesystem._options["secret_key"] == password.replace("%2F", "/")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda uri: uri.replace("s3:", "s4:"),
        lambda uri: uri.replace("bucket", "buc ket"),
        lambda uri: uri.replace("bucket", "[bucket"),
        lambda uri: uri + "&token=hush",
        lambda uri: uri,
    ],
)
@pytest.mark.parametrize("password", ["hush", "hush/hush", "hush hush"])
def test_no_error_shows_a_secret(s3, spoil, password):
    with pytest.raises(ValueError, match="ket/lost data") as refusal:
        Source(spoil(s3.uri("lost data", f"key:{password}")))
    assert "hush" not in "".join(traceback.format_exception(refusal.value))


def test_a_file_uri_may_have_spaces_and_wildcards(tmp_path):
    (tmp_path / "a b1.jsonl").write_text('{"id": 1}')
    assert ids(f"file://{tmp_path}/a b?.jsonl") == [1]
