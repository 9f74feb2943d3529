"""Hand-made servers of a click model: python -m benchmarks.peers.serving_scripts predict|onnx MODEL

Each is a bare ASGI function on uvicorn with uvloop, httptools and orjson, which is quicker than any framework, and
scores on one thread. Both take the requests of `rayrec serve`, and neither checks them or has any limits.
"""

import gc
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import uvicorn
from xxhash import xxh32_intdigest

Score = Callable[[dict[str, Any], list[dict[str, Any]]], np.ndarray]


def by_predict(folder: str) -> Score:
    import torch

    import rayrec
    from rayrec.kernels.allocator import keep_freed_memory

    keep_freed_memory()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    model = rayrec.load(folder, "cpu")
    return lambda user, rows: model.predict([user | row for row in rows] if user else rows)["score"].to_numpy()


def by_onnx_runtime(file: str) -> Score:
    """The exported graph, with the encoding that its spec describes. The user's columns are encoded once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    spec = orjson.loads(Path(file).with_suffix(".features.json").read_bytes())
    numbers = spec["dense"]["columns"]
    fields = [(field["column"], int(field["seed"]) % 2**32) for field in spec["fields"]]
    table_rows = np.array([field["rows"] for field in spec["fields"]])

    def dense_of(rows: list[dict[str, Any]]) -> np.ndarray:
        values = np.array([[row.get(name) or 0 for name in numbers] for row in rows], np.float32)
        return np.copysign(np.log1p(np.abs(values)), values)

    def score(user: dict[str, Any], rows: list[dict[str, Any]]) -> np.ndarray:
        if user:  # who has all the numbers
            dense = dense_of([user]).repeat(len(rows), axis=0)
            hashes = np.empty((len(rows), len(fields)), np.int64)
            for place, (name, seed) in enumerate(fields):
                if name in user:
                    hashes[:, place] = xxh32_intdigest((user[name] or "").encode(), seed)
                else:
                    hashes[:, place] = [xxh32_intdigest((row.get(name) or "").encode(), seed) for row in rows]
        else:
            dense = dense_of(rows)
            hashes = np.array(
                [[xxh32_intdigest((row.get(name) or "").encode(), seed) for name, seed in fields] for row in rows]
            )
        return session.run(["score"], {"dense": dense, "ids": hashes % table_rows})[0]

    return score


def main(kind: str, model: str) -> None:
    score = {"predict": by_predict, "onnx": by_onnx_runtime}[kind](model)

    async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
        pieces = [await receive()]
        while pieces[-1].get("more_body"):
            pieces.append(await receive())
        if pieces[-1]["type"] != "http.request":
            return
        request = orjson.loads(b"".join([piece["body"] for piece in pieces]))
        body = orjson.dumps({"score": score(request.get("user"), request["rows"])}, option=orjson.OPT_SERIALIZE_NUMPY)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    gc.freeze()
    gc.set_threshold(20_000)
    bound = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{bound.getsockname()[1]}", flush=True)
    quiet = {"log_level": "error", "access_log": False, "proxy_headers": False, "server_header": False}
    config = uvicorn.Config(app, loop="uvloop", http="httptools", ws="none", lifespan="off", **quiet)
    uvicorn.Server(config).run([bound])


if __name__ == "__main__":
    main(*sys.argv[1:])
