"""implicit's ALS on files of `user,item` rows, with Recall@20 per user after some of its iterations.

    python implicit_als.py TRAIN VALID --factors 256 --regularization 100 --alpha 50 --at 4 8 12

It prints a line of JSON for each of those. Its `time` is the Unix time less all that validation has taken.
It imports nothing of rayrec's, so that it can run in an environment of its own.
"""

import argparse
import json
import time

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

K = 20


def recall(model: AlternatingLeastSquares, training: csr_matrix, valid: pd.DataFrame) -> float:
    """The mean over users, without their training items. The ids are whole numbers from 0."""
    users = np.unique(valid["user"])
    top, _ = model.recommend(users, training[users], N=K)
    is_hit = (top[users.searchsorted(valid["user"])] == valid["item"].to_numpy()[:, None]).any(1)
    return float(pd.Series(is_hit).groupby(valid["user"].to_numpy()).mean().mean())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--factors", type=int, required=True)
    parser.add_argument("--regularization", type=float, required=True)
    parser.add_argument("--alpha", type=float, required=True)
    parser.add_argument("--at", type=int, nargs="+", required=True)
    parser.add_argument("--threads", type=int, default=0)
    options = parser.parse_args()

    threadpool_limits(1, "blas")  # as its authors advise, since implicit runs threads of its own
    rows = pd.read_csv(options.train)
    training = csr_matrix((np.ones(len(rows), np.float32), (rows["user"], rows["item"])))
    model = AlternatingLeastSquares(
        options.factors,
        options.regularization,
        options.alpha,
        iterations=max(options.at),
        num_threads=options.threads,
        random_state=0,
    )
    validating = 0.0

    def after_iteration(number: int, seconds: float, loss: float | None) -> None:
        nonlocal validating
        if number + 1 not in options.at:
            return
        now = time.time()
        line = {"iterations": number + 1, "time": now - validating}
        print(json.dumps(line | {"recall": recall(model, training, pd.read_csv(options.valid))}), flush=True)
        validating += time.time() - now

    model.fit(training, show_progress=False, callback=after_iteration)


if __name__ == "__main__":
    main()
