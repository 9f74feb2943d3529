"""TorchRec's DLRM with fbgemm's fused embedding optimizer, oneDNN's products and rayrec's allocator settings."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from benchmarks.peers.set_ups import CPU_HAS_BF16, SetUp, use_onednn
from rayrec.kernels.allocator import keep_freed_memory

CPU = torch.device("cpu")


class TorchRecDLRM:
    def __init__(
        self,
        table_rows: list[int],
        dim: int,
        bottom: list[int],
        top: list[int],
        sgd: bool,
        device: torch.device = CPU,
        compiled: bool = False,
    ) -> None:
        """`compiled` makes the steps quicker, but the first one takes seconds, so a short script is better without."""
        keep_freed_memory()
        self.device = device
        has_bf16 = CPU_HAS_BF16 if device == CPU else torch.cuda.is_bf16_supported(including_emulation=False)
        self.set_up = SetUp("bf16" if has_bf16 else "fp32", compiled)
        self.names = [f"C{number + 1}" for number in range(len(table_rows))]
        tables = [
            EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=rows, feature_names=[name])
            for name, rows in zip(self.names, table_rows, strict=True)
        ]
        model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 13, bottom, [*top, 1], device)
        self.model = fuse_embedding_optimizer(model, torch.optim.SGD if sgd else RowWiseAdagrad, {"lr": 0.02}, device)
        dense = [value for name, value in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.SGD(dense, 0.02) if sgd else torch.optim.Adam(dense, 0.001, fused=True)
        use_onednn(self.model)
        self._compiled = None

    def _dense_part(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """All of DLRM's forward pass but the tables, which stay with fbgemm's kernels."""
        return self.model.over_arch(self.model.inter_arch(self.model.dense_arch(dense), embedded))

    def prepare(self, label: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> tuple:
        values = torch.from_numpy(np.ascontiguousarray(ids.T)).flatten()
        offsets = torch.arange(len(values) + 1, dtype=torch.int32)
        sparse = KeyedJaggedTensor.from_offsets_sync(self.names, values, offsets)
        batch = torch.from_numpy(label).float(), torch.from_numpy(dense), sparse
        return batch if self.device == CPU else tuple(part.pin_memory() for part in batch)

    def step(self, label: torch.Tensor, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> None:
        if self.device != CPU:
            label, dense, sparse = (part.to(self.device, non_blocking=True) for part in (label, dense, sparse))
        if self.set_up.compiled and self._compiled is None:
            torch.compiler.reset()  # or the shapes of earlier models would count towards its limit
            self._compiled = torch.compile(self._dense_part, dynamic=False)
        dense_part = self._compiled if self.set_up.compiled else self._dense_part
        with self.set_up.autocast(self.device.type):
            logits = dense_part(dense, self.model.sparse_arch(sparse)).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), label)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
