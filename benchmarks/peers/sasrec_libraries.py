"""SASRec in RecTools or RePlay, trained until it reaches a test NDCG@10 or runs out of time.

It runs in the library's own environment, and prints one JSON object. Only training is timed, and a peer may stop at
the first epoch whose test score is good enough, which favours it. The settings are those of the published run (one
layer, 256 negatives), but with bf16 and shorter padding where those are quicker.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

K = 10


class Peer(NamedTuple):
    train_epoch: Callable[[], None]
    recommend: Callable[[], np.ndarray]
    """The K best unseen items of each user, given all but the user's last event."""


def rectools(train: pd.DataFrame, known: pd.DataFrame, options: argparse.Namespace) -> Peer:
    from pytorch_lightning import Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def dataset_of(events: pd.DataFrame) -> Dataset:
        columns = {"user_id": events["user"], "item_id": events["item"], "weight": 1}
        return Dataset.construct(pd.DataFrame(columns | {"datetime": pd.to_datetime(events.index, unit="s")}))

    def trainer() -> Trainer:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        return Trainer(accelerator="cpu", precision="bf16-mixed", **quiet)

    model = SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=options.dim,
        dropout_rate=options.dropout,
        session_max_len=options.length,
        loss="sampled_softmax",
        n_negatives=256,
        lr=options.lr,
        get_trainer_func=trainer,
    )
    trained_on, histories = dataset_of(train), dataset_of(known)

    def recommend() -> np.ndarray:
        found = model.recommend(known["user"].unique(), histories, K, filter_viewed=True)
        return found.pivot(index="user_id", columns="rank", values="item_id").to_numpy()

    return Peer(lambda: model.fit_partial(trained_on, 1, 1), recommend)


def replay(train: pd.DataFrame, known: pd.DataFrame, options: argparse.Namespace) -> Peer:
    """RePlay's model and sampled loss on padded tensors that are ready in memory, without its loader or Lightning."""
    from replay.data import FeatureHint, FeatureType
    from replay.data.nn import TensorFeatureInfo, TensorSchema
    from replay.nn.loss import CESampled
    from replay.nn.sequential import SasRec

    padding = num_items = int(known["item"].max()) + 1

    def padded(events: pd.DataFrame, length: int) -> torch.Tensor:
        from_end = events.groupby("user").cumcount(ascending=False)
        last = events[from_end < length]
        items = np.full((events["user"].max() + 1, length), padding)
        items[last["user"], length - 1 - from_end[last.index]] = last["item"]
        return torch.from_numpy(items)

    sizes = {"cardinality": num_items, "padding_value": padding, "embedding_dim": options.dim}
    schema = TensorSchema([TensorFeatureInfo("item", FeatureType.CATEGORICAL, True, FeatureHint.ITEM_ID, **sizes)])
    body = SasRec.from_params(schema, options.dim, 1, 1, options.length, options.dropout).body
    model = SasRec(body, CESampled(ignore_index=padding))
    optimizer = torch.optim.Adam(model.parameters(), options.lr, (0.9, 0.98), fused=True)
    sequences, histories = padded(train, options.length + 1), padded(known, options.length)

    def train_epoch() -> None:
        model.train()
        for batch in sequences[torch.randperm(len(sequences))].split(128):
            items, targets = batch[:, :-1], batch[:, 1:, None]
            is_real = items != padding
            negatives = torch.randint(num_items, (options.negatives,))
            with torch.autocast("cpu", torch.bfloat16):
                loss = model({"item": items}, is_real, None, targets, negatives, is_real[..., None])["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def recommend() -> np.ndarray:
        model.eval()
        scores = torch.cat([model({"item": items}, items != padding)["logits"] for items in histories.split(1024)])
        scores[known["user"].to_numpy(), known["item"].to_numpy()] = -torch.inf
        return scores.topk(K).indices.numpy()

    return Peer(train_epoch, recommend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["rectools", "replay"])
    parser.add_argument("events", help="a CSV file of user and item, in each user's order of time")
    parser.add_argument("--target", type=float, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    for name, default in {"dim": 256, "length": 20, "negatives": 2048, "dropout": 0.5, "lr": 0.002}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    events = pd.read_csv(options.events)[["user", "item"]].apply(lambda column: pd.factorize(column)[0])
    from_end = events.groupby("user").cumcount(ascending=False)
    tested = events[from_end == 0].sort_values("user")["item"].to_numpy()
    peer = {"rectools": rectools, "replay": replay}[options.library](
        events[from_end > 1], events[from_end > 0], options
    )
    seconds, best, epochs = 0.0, 0.0, 0
    while best < options.target and seconds < options.seconds:
        began = time.perf_counter()
        peer.train_epoch()
        seconds += time.perf_counter() - began
        epochs += 1
        hits = peer.recommend() == tested[:, None]
        ndcg = float((hits / np.log2(2 + np.arange(K))).sum(1).mean())
        best = max(best, ndcg)
        print(f"  {options.library}: epoch {epochs}, {seconds:.0f} s, NDCG@{K} {ndcg:.4f}", file=sys.stderr, flush=True)
    print(json.dumps({"seconds": seconds, "ndcg": best, "epochs": epochs}))


if __name__ == "__main__":
    main()
