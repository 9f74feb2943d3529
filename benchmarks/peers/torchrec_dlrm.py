"""TorchRec's DLRM with fbgemm's fused embedding optimizer."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad


class TorchRecDLRM:
    def __init__(self, table_rows: list[int], dim: int, bottom: list[int], top: list[int], sgd: bool) -> None:
        self.names = [f"C{number + 1}" for number in range(len(table_rows))]
        tables = [
            EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=rows, feature_names=[name])
            for name, rows in zip(self.names, table_rows, strict=True)
        ]
        cpu = torch.device("cpu")
        model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 13, bottom, [*top, 1], cpu)
        self.model = fuse_embedding_optimizer(model, torch.optim.SGD if sgd else RowWiseAdagrad, {"lr": 0.02}, cpu)
        dense = [value for name, value in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.SGD(dense, 0.02) if sgd else torch.optim.Adam(dense, 0.001, fused=True)

    def prepare(self, label: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> tuple:
        values = torch.from_numpy(np.ascontiguousarray(ids.T)).flatten()
        offsets = torch.arange(len(values) + 1, dtype=torch.int32)
        sparse = KeyedJaggedTensor.from_offsets_sync(self.names, values, offsets)
        return torch.from_numpy(label).float(), torch.from_numpy(dense), sparse

    def step(self, label: torch.Tensor, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> None:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(self.model(dense, sparse).squeeze(1), label)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
