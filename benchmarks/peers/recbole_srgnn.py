"""RecBole's SRGNN at the paper's settings, stepped as its trainer does, but with Adam fused."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
from recbole.model.sequential_recommender.srgnn import SRGNN

from benchmarks.peers.set_ups import SetUp, use_onednn

MAX_LENGTH = 50  # RecBole's default; it pads every session to this


class RecBoleSRGNN:
    def __init__(self, num_items: int) -> None:
        fields = {"USER_ID_FIELD": "session", "ITEM_ID_FIELD": "item", "LIST_SUFFIX": "s", "NEG_PREFIX": "not_"}
        fields |= {"ITEM_LIST_LENGTH_FIELD": "length", "MAX_ITEM_LIST_LENGTH": MAX_LENGTH, "device": "cpu"}
        config = defaultdict(lambda: None, fields | {"embedding_size": 100, "step": 1, "loss_type": "CE"})
        self.model = SRGNN(config, SimpleNamespace(num=lambda field: num_items + 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.001, weight_decay=1e-5, fused=True)
        self.set_up = SetUp("fp32")
        use_onednn(self.model)

    def prepare(self, offsets: np.ndarray, clicks: np.ndarray, targets: np.ndarray) -> dict[str, torch.Tensor]:
        padded = np.zeros((len(targets), MAX_LENGTH), np.int64)
        for row, session in zip(padded, np.split(clicks + 1, offsets[1:-1]), strict=True):
            row[: len(session)] = session[-MAX_LENGTH:]
        arrays = {"items": padded, "length": (padded > 0).sum(1), "item": targets.astype(np.int64) + 1}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def step(self, interaction: dict[str, torch.Tensor]) -> None:
        self.optimizer.zero_grad()
        with self.set_up.autocast():
            loss = self.model.calculate_loss(interaction)
        loss.backward()
        self.optimizer.step()
