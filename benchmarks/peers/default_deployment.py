"""A model on Ray Serve as its guide has one write it: a class that calls `predict`, with every default.

`python -m benchmarks.peers.default_deployment ADDRESS MODEL PORT [REQUESTS]` prints a line when it answers, and stops
Serve when its input is closed. REQUESTS raises the replica's limit on requests under way, which is 5 by default.
"""

import sys

import ray
from ray import serve
from starlette.requests import Request

import rayrec


@serve.deployment
class Clicks:
    def __init__(self, model: str) -> None:
        self.model = rayrec.load(model, "cpu")
        self.model.predict([{}])  # so that no request waits for kernels to load

    async def __call__(self, request: Request) -> dict[str, list[float]]:
        return self.model.predict((await request.json())["rows"]).to_pydict()


if __name__ == "__main__":
    address, model, port, *limit = sys.argv[1:]
    options = {"max_ongoing_requests": int(limit[0])} if limit else {}
    ray.init(address, log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(Clicks.options(**options).bind(model))  # type: ignore[attr-defined]
    print("ready", flush=True)
    sys.stdin.read()
    serve.shutdown()
