"""Reading from an object store: how many requests it takes, and what its faults do."""

import gzip
import io
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.s3_server import Proxy
from rayrec import UserError, remote_files, retries, storage
from rayrec.checkpoints.fences import FolderLost
from rayrec.data.cache import CachedInput
from rayrec.data.files import find_files
from rayrec.data.read_ahead import SPLITS_AT_ONCE, started_ahead
from rayrec.errors import Interrupted, StorageOutage
from rayrec.storage import Location
from rayrec.training.monitor import Monitor
from tests.helpers import lines, source, table

# As pyarrow words them.
SLOW_DOWN = "AWS Error SLOW_DOWN during ListObjectsV2 operation: Please reduce your request rate."
HEAD_503 = "AWS Error UNKNOWN (HTTP status 503) during HeadObject operation: No response body."
RESET = "AWS Error NETWORK_CONNECTION during GetObject operation: curlCode: 56, Failure when receiving data"
DENIED = "AWS Error ACCESS_DENIED during HeadObject operation: No response body."
NO_BUCKET = "AWS Error NO_SUCH_BUCKET during CreateMultipartUpload operation: The specified bucket does not exist"


@pytest.fixture
def proxy(s3):
    with Proxy(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as proxy:
        yield proxy


@pytest.fixture
def counted(proxy, tmp_path):
    """A folder on moto whose requests pass through the proxy."""
    options = f"endpoint_override=127.0.0.1:{proxy.port}&scheme=http&region=us-east-1"
    return Location.of(f"s3://rayrec/{tmp_path.name}?{options}")


class Faulty:
    """A store in a local folder. `fault(name)` gives the message with which a call fails, if it does."""

    def __init__(self, folder):
        self.real = pa.fs.SubTreeFileSystem(str(folder), pa.fs.LocalFileSystem())
        self.root = Location.of(f"s3://{folder.name}")
        self.real.create_dir("bucket")
        self.fault = lambda name: None
        self.calls = Counter()
        self.reads = []

    def fail_first(self, count, message, only=None):
        self.calls.clear()
        self.fault = lambda name: message if only in (None, name) and self.calls[name] <= count else None

    def call(self, name):
        self.calls[name] += 1
        if message := self.fault(name):
            raise OSError(message)

    def __getattr__(self, name):
        def request(*arguments, **options):
            self.call(name)
            return getattr(self.real, name)(*arguments, **options)

        return request

    def open_input_file(self, path):
        self.call("open_input_file")
        store = self

        def content():
            with self.real.open_input_file(path) as file:
                return file.read()

        class Object(io.BytesIO):
            def size(self):
                return len(self.getvalue())

            def metadata(self):
                return {"ETag": b"%d" % hash(self.getvalue())}

            def read_at(self, count, offset):
                store.call("read_at")
                store.reads.append(count)
                return content()[offset : offset + count]

        return Object(content())


@pytest.fixture
def store(tmp_path, monkeypatch):
    faulty, file_system = Faulty(tmp_path), storage._file_system
    monkeypatch.setattr(storage, "_file_system", lambda name: (faulty, "bucket") if name else file_system(name))
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retries, "_reached_stores", set())
    monkeypatch.setattr(retries, "_outages", {})
    monkeypatch.setattr(retries, "_told_at", None)
    return faulty


def parquet_bytes(rows, **options):
    pq.write_table(rows, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def tables(reader):
    return [chunk.table() for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split)]


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_a_row_group_takes_few_requests_and_gives_the_same_chunks(
    counted, proxy, tmp_path, monkeypatch, fits_in_memory
):
    content = parquet_bytes(table(40_000), use_dictionary=False, compression="none", data_page_size=2**15)
    (tmp_path / "a.parquet").write_bytes(content)
    (counted / "a.parquet").write(content)
    (reader,) = source(counted / "a.parquet").readers
    if not fits_in_memory:
        monkeypatch.setattr(remote_files, "PLANNED_BYTES", len(content) // 2)
    proxy.requests.clear()
    assert tables(reader) == tables(source(tmp_path / "a.parquet").readers[0])
    if fits_in_memory:  # the footer, and the pages
        assert proxy.requests == {"HEAD": 1, "GET": 1 + -(-len(content) // remote_files.REQUEST_BYTES)}


def test_a_compressed_stream_is_fetched_in_growing_requests(counted, proxy):
    text = random.Random(0).randbytes(12 * 2**20)
    (counted / "a.gz").write(gzip.compress(text, 0))
    (file,) = find_files(str(counted))
    proxy.requests.clear()
    with file.stream("gzip") as stream:
        assert stream.read() == text
    assert proxy.requests["GET"] <= 10  # Arrow makes 192 reads


def test_splits_of_one_file_that_start_together_share_its_check(counted, proxy):
    (counted / "a.tsv").write("\n".join(lines(3000)).encode())
    (reader,) = source(counted, ["data.block_mb=0.1"]).readers
    expected = [chunk.text for split in range(8) for chunk in reader.chunks(split)]
    proxy.requests.clear()
    proxy.delay = 0.3
    streams = started_ahead([reader.chunks(split) for split in range(8)])
    assert [chunk.text for stream in streams for chunk in stream] == expected
    assert proxy.requests["GET"] == 8
    assert proxy.requests["HEAD"] < 4


def test_streams_started_ahead_keep_their_items_and_errors_in_order():
    started = []

    def stream(index):
        started.append(index)
        if index == 70:
            raise UserError("the last")
        yield from range(index % 3)

    streams = started_ahead([stream(index) for index in range(71)])
    for index in range(70):
        assert list(streams[index]) == list(range(index % 3))
        assert max(started) <= index + 1.5 * SPLITS_AT_ONCE
    with pytest.raises(UserError, match="the last"):
        next(streams[70])


@pytest.mark.parametrize("seed", range(20))
def test_any_reads_give_the_files_bytes_through_faults(store, monkeypatch, seed):
    for name, size in [("REQUEST_BYTES", 64), ("READ_AHEAD_BYTES", 256), ("_MIN_REQUEST_BYTES", 8)]:
        monkeypatch.setattr(remote_files, name, size)
    monkeypatch.setattr(remote_files, "PLANNED_BYTES", 600)
    draw, faults = random.Random(seed), random.Random(seed)
    (store.root / "a").write(content := draw.randbytes(2000))
    store.fault = lambda name: RESET if faults.random() < 0.1 else None
    reference = io.BytesIO(content)
    with (store.root / "a").open() as file:
        borders = sorted(draw.sample(range(2100), 2 * draw.randrange(4)))
        file.will_read(list(map(range, borders[::2], borders[1::2])))
        for _ in range(60):
            if draw.random() < 0.2:
                file.seek(reference.seek(draw.choice([*borders, draw.randrange(2000)])))
            count = draw.randrange(150)
            assert file.read(count) == reference.read(count)
    assert max(store.reads) <= 64


def test_reading_ahead_is_bounded(store, monkeypatch):
    monkeypatch.setattr(remote_files, "READ_AHEAD_BYTES", 2**17)
    (store.root / "a").write(bytes(2**21))
    with (store.root / "a").open() as file:
        while file.read(2**14):
            held = sum(len(piece.span) for piece in file._reader._unplanned.pieces)
            assert held <= 3 * 2**17
    assert sum(store.reads) == 2**21


@pytest.mark.parametrize("message", [SLOW_DOWN, HEAD_503, RESET])
def test_every_kind_of_request_is_retried(store, message):
    assert not store.root.children()
    first, second, third = (store.root / name for name in "abc")

    def stream():
        with first.create() as file:
            file.write(b"streamed")

    for request, expected in [
        (lambda: first.write(b"one"), None),
        (first.read, b"one"),
        (stream, None),
        (lambda: first.copy(second), None),
        (lambda: second.move(third), None),
        (first.delete, None),
        (lambda: list(store.root.children()), [third]),
        (third.read, b"streamed"),
    ]:
        store.fail_first(3, message)
        assert request() == expected
        assert max(store.calls.values()) > 3


@pytest.mark.parametrize("message", [DENIED, NO_BUCKET, RESET])
def test_a_refusal_or_a_wrong_address_is_not_retried(store, message):
    store.fail_first(1, message)
    with pytest.raises(UserError, match="Cannot write"):
        (store.root / "a").write(b"")
    assert store.calls.total() == 1


def test_a_retried_write_checks_its_fence_again_and_the_wait_is_told_once(store, capsys):
    def check():
        store.root.children()
        if store.calls["open_output_stream"] == 3:
            raise FolderLost

    store.fail_first(3, SLOW_DOWN, only="open_output_stream")
    with pytest.raises(FolderLost), storage.behind(SimpleNamespace(folder=store.root, check=check, drafts=None)):
        (store.root / "a").write(b"late")
    assert not (store.root / "a").exists()
    assert capsys.readouterr().err.count("Waiting for storage") == 1


def test_the_notices_of_many_workers_are_relayed_once(store, capsys):
    for line in ["(1) Something else\n", "(2) Waiting for storage, A\n", "(3) Waiting for storage, B\n"]:
        retries.relay(line)
    assert capsys.readouterr().err == "Waiting for storage, A\n"


def test_a_file_that_is_replaced_during_an_outage_is_noticed(store):
    (store.root / "a").write(b"one")
    (file,) = find_files(str(store.root))
    for opened in (file, file.location):
        with opened.open() as stream:
            file.location.write(file.location.read()[::-1])
            store.fail_first(1, SLOW_DOWN, only="read_at")
            with pytest.raises((UserError, OSError), match=r"(changed|replaced) while it was being read"):
                stream.read()


@pytest.mark.parametrize("name", ["a.parquet", "a.tsv", "a.tsv.gz"])
def test_spent_patience_is_an_outage_and_not_a_damaged_file(store, monkeypatch, name):
    text = "\n".join(lines(100)).encode()
    contents = {"a.parquet": parquet_bytes(table(20_000)), "a.tsv": text, "a.tsv.gz": gzip.compress(text)}
    (store.root / name).write(contents[name])
    (reader,) = source(store.root).readers
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.02)
    for num_good_reads in range(1 + (name == "a.parquet")):
        store.calls.clear()
        store.fault = lambda name, good=num_good_reads: SLOW_DOWN if store.calls["read_at"] > good else None
        with pytest.raises(StorageOutage, match="still failing"):
            tables(reader)


def test_a_stops_spent_patience_or_a_signal_ends_the_wait_of_other_threads(store, monkeypatch):
    monkeypatch.setattr(retries, "STOPPING_PATIENCE_SECONDS", 0)
    store.fault = lambda name: SLOW_DOWN
    stopping = threading.Event()
    with retries.stopping_on(stopping.is_set), ThreadPoolExecutor() as pool:
        listing = pool.submit(store.root.children)
        stopping.set()
    assert isinstance(listing.exception(), StorageOutage)
    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor() as pool:
        listing = pool.submit(store.root.children)
        raise KeyboardInterrupt
    assert isinstance(listing.exception(), StorageOutage)


@pytest.mark.parametrize(("outage_seconds", "is_saved"), [(30, True), (550, True), (650, False)])
def test_a_stop_waits_ten_minutes_in_all_for_the_store(store, monkeypatch, outage_seconds, is_saved):
    clock = SimpleNamespace(now=0)

    def sleep(seconds):
        clock.now += max(seconds, 0.01)

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    store.fault = lambda name: SLOW_DOWN if clock.now < outage_seconds else None
    for _ in range(2):
        with nullcontext() if is_saved else pytest.raises(Interrupted), retries.stopping_on(lambda: True):
            (store.root / "a").write(b"saved")
    assert clock.now == pytest.approx(min(outage_seconds, 600), abs=10)


def test_a_second_ctrl_c_ends_the_wait_of_a_stop(store):
    store.fault = lambda name: SLOW_DOWN
    with pytest.raises(Interrupted, match="again"), retries.stopping_on(lambda: True), ThreadPoolExecutor() as pool:
        saving = pool.submit((store.root / "a").write, b"")
        raise Interrupted("again")
    assert isinstance(saving.exception(), StorageOutage)


def test_a_failed_tensorboard_upload_is_only_told(store, capsys):
    store.fault = lambda name: SLOW_DOWN
    with Monitor(store.root) as monitor:
        monitor.emit({"kind": "line", "line": {"step": 1, "epoch": 1.0, "auc": 0.5}})
    assert "TensorBoard's files were not uploaded" in capsys.readouterr().err


def test_the_cache_fills_for_a_folder_whose_listing_rounds_times_differently(store):
    (store.root / "a.tsv").write(b"one")
    (listed,) = find_files(str(store.root))
    file = type(listed)(listed.location, listed.size, listed.modified_ns + 123_000_000, 0)
    cached = CachedInput(store.root, [file], allowance=1)

    def read(encode):
        return [(nbytes, rows()) for nbytes, rows in cached.parts(0, 3, encode)]

    expected = read(lambda: iter([(len(file.first_bytes(3)), lambda: ({}, []))]))
    assert read(pytest.fail) == expected
    store.fault = lambda name: SLOW_DOWN  # the file is read instead, and the entry is kept
    assert read(lambda: iter([(3, lambda: ({}, []))])) == expected
    store.fault = lambda name: None
    assert read(pytest.fail) == expected
