"""TorchRec's DLRM with fbgemm's fused embedding optimizer."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

CPU = torch.device("cpu")


class TorchRecDLRM:
    def __init__(
        self, table_rows: list[int], dim: int, bottom: list[int], top: list[int], sgd: bool, device: torch.device = CPU
    ) -> None:
        self.device = device
        self.in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.names = [f"C{number + 1}" for number in range(len(table_rows))]
        tables = [
            EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=rows, feature_names=[name])
            for name, rows in zip(self.names, table_rows, strict=True)
        ]
        model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 13, bottom, [*top, 1], device)
        self.model = fuse_embedding_optimizer(model, torch.optim.SGD if sgd else RowWiseAdagrad, {"lr": 0.02}, device)
        dense = [value for name, value in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.SGD(dense, 0.02) if sgd else torch.optim.Adam(dense, 0.001, fused=True)

    def prepare(self, label: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> tuple:
        values = torch.from_numpy(np.ascontiguousarray(ids.T)).flatten()
        offsets = torch.arange(len(values) + 1, dtype=torch.int32)
        sparse = KeyedJaggedTensor.from_offsets_sync(self.names, values, offsets)
        batch = torch.from_numpy(label).float(), torch.from_numpy(dense), sparse
        return batch if self.device == CPU else tuple(part.pin_memory() for part in batch)

    def step(self, label: torch.Tensor, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> None:
        if self.device != CPU:
            label, dense, sparse = (part.to(self.device, non_blocking=True) for part in (label, dense, sparse))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16):
            logits = self.model(dense, sparse).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), label)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
