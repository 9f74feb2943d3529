"""A real S3 server on loopback, behind a proxy that makes it slow or unavailable. It needs `minio` on the PATH."""

import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, parse_headers
from io import BufferedIOBase, BytesIO

from pyarrow.fs import S3FileSystem

HOST = "127.0.0.1"
BUCKET = "bench"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_COPY_BYTES = 2**20


class Proxy(socketserver.ThreadingTCPServer):
    """An HTTP proxy on loopback that delays and counts requests, and answers 503 when told to."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream_port: int, delay: float = 0.0) -> None:
        super().__init__((HOST, 0), _Connection)
        self.upstream_port = upstream_port
        self.delay = delay
        """Seconds added to each request."""
        self.requests: Counter[str] = Counter()
        """The requests that were passed on, by method."""
        self.num_refused = 0
        self._down_until = 0.0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def port(self) -> int:
        return self.server_address[1]

    def fail_for(self, seconds: float) -> None:
        """Answer every request of the next `seconds` with 503."""
        self._down_until = time.monotonic() + seconds

    def admits(self, method: str, target: str) -> bool:
        """Count a request, and say whether it is passed on."""
        with self._lock:
            if time.monotonic() < self._down_until:
                self.num_refused += 1
                return False
            self.requests[method] += 1
            return True

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Connection(socketserver.StreamRequestHandler):
    """One client's connection. Requests are parsed only to find their ends, and answers are copied as they come."""

    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection((HOST, self.server.upstream_port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=self._copy_answers, args=(upstream,), daemon=True).start()
            try:
                while self._pass_request(upstream):
                    pass
            finally:
                upstream.shutdown(socket.SHUT_RDWR)

    def _copy_answers(self, upstream: socket.socket) -> None:
        buffer = memoryview(bytearray(_COPY_BYTES))
        with suppress(OSError):
            while size := upstream.recv_into(buffer):
                self.connection.sendall(buffer[:size])
            self.connection.shutdown(socket.SHUT_RDWR)

    def _pass_request(self, upstream: socket.socket) -> bool:
        """Pass on or refuse the next request. False once the connection is to be closed."""
        lines = [self.rfile.readline()]
        while lines[-1].strip():
            lines.append(self.rfile.readline())
        if not lines[-1]:
            return False
        method, target, _ = lines[0].decode().split()
        headers = parse_headers(BytesIO(b"".join(lines[1:])))
        is_chunked = headers["Transfer-Encoding"] == "chunked"
        body = _chunks(self.rfile) if is_chunked else _pieces(self.rfile, int(headers["Content-Length"] or 0))
        time.sleep(self.server.delay)
        if self.server.admits(method, target):
            upstream.sendall(b"".join(lines))
            for piece in body:
                upstream.sendall(piece)
            return True
        if not headers["Expect"]:  # otherwise the client holds its body back
            for _ in body:
                pass
        self.wfile.write(
            b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"
            % (len(_SLOW_DOWN), b"" if method == "HEAD" else _SLOW_DOWN)
        )
        return False


def _pieces(stream: BufferedIOBase, size: int) -> Iterator[bytes]:
    """The next `size` bytes of the stream."""
    while size and (piece := stream.read(min(size, _COPY_BYTES))):
        size -= len(piece)
        yield piece


def _chunks(stream: BufferedIOBase) -> Iterator[bytes]:
    """A body in HTTP's chunked encoding, as it was sent."""
    while line := stream.readline():
        yield line
        size = int(line.partition(b";")[0], 16)
        if size == 0:
            break
        yield from _pieces(stream, size + len(b"\r\n"))
    while line := stream.readline():  # trailers, up to an empty line
        yield line
        if not line.strip():
            break


@dataclass(frozen=True)
class S3Server:
    """A running server with one empty bucket."""

    proxy: Proxy

    def uri(self, path: str = "") -> str:
        """The URI of a path in the bucket, by way of the proxy."""
        return f"s3://{BUCKET}/{path}?endpoint_override={HOST}:{self.proxy.port}&scheme=http&region=us-east-1"


@contextmanager
def s3_server(delay: float = 0.025) -> Iterator[S3Server]:
    """Run MinIO with `delay` seconds added to each request. Its keys are in this process's environment meanwhile."""
    program = shutil.which("minio")
    if program is None:
        raise SystemExit("This benchmark needs `minio` on the PATH. conda-forge has it as minio-server.")
    user, password = "benchmark", secrets.token_hex(16)
    port = _free_port()
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    keys = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_EC2_METADATA_DISABLED": "true"}
    with tempfile.TemporaryDirectory() as folder, _environment(keys):
        command = [program, "server", f"{folder}/data", "--address", f"{HOST}:{port}", "--certs-dir", f"{folder}/certs"]
        with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
            try:
                _wait_until_ready(process, port)
                direct = S3FileSystem(
                    endpoint_override=f"{HOST}:{port}", scheme="http", region="us-east-1", allow_bucket_creation=True
                )
                direct.create_dir(BUCKET)
                with Proxy(port, delay) as proxy:
                    yield S3Server(proxy)
            finally:
                process.kill()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_ready(process: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            connection = HTTPConnection(HOST, port, timeout=5)
            connection.request("GET", "/minio/health/cluster")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise SystemExit("MinIO did not start.")
