"""DeepFM and DCN-V2 from FuxiCTR's layers. Its wheel holds the parts but not these models.

Its own step runs Adam over every row of every table. Here the tables have sparse gradients and Adagrad, so that only
the batch's rows change, as in rayrec.
"""

import tempfile

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import CrossNetV2, FactorizationMachine, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel

from benchmarks.peers.set_ups import SetUp, use_onednn


class FuxiModel(BaseModel):
    def __init__(self, name: str, table_rows: list[int], dim: int, mlp: list[int], cross_layers: int) -> None:
        features = FeatureMap("criteo", "")
        features.features.update({f"I{at}": {"type": "numeric", "source": ""} for at in range(13)})
        for at, rows in enumerate(table_rows):
            features.features[f"C{at}"] = {"type": "categorical", "source": "", "vocab_size": rows}
        features.labels, features.default_emb_dim, features.num_fields = ["label"], dim, len(features.features)
        super().__init__(features, verbose=0, model_root=tempfile.gettempdir(), metrics=["AUC"])
        width, self.is_deepfm = features.sum_emb_out_dim(), name == "deepfm"
        self.embedding = FeatureEmbedding(features, dim)
        self.mlp = MLP_Block(width, mlp, output_dim=1 if self.is_deepfm else None)
        if self.is_deepfm:
            self.machine = FactorizationMachine(features)
        else:
            self.cross, self.output = CrossNetV2(width, cross_layers), torch.nn.Linear(width + mlp[-1], 1)
        self.reset_parameters()
        use_onednn(self)
        tables = [module for module in self.modules() if isinstance(module, torch.nn.Embedding)]
        for table in tables:
            table.sparse = True
        sparse = {table.weight for table in tables}
        dense = [value for value in self.parameters() if value not in sparse]
        self.optimizers = torch.optim.Adagrad(list(sparse), 0.02), torch.optim.Adam(dense, 0.001, fused=True)
        self.set_up = SetUp("fp32")
        torch.compiler.reset()
        self._compiled = torch.compile(self._dense_part, dynamic=False)

    def _dense_part(self, embedded: torch.Tensor) -> torch.Tensor:
        flat = embedded.flatten(1)
        if self.is_deepfm:
            return self.machine.fm_layer(embedded) + self.mlp(flat)
        return self.output(torch.cat([self.cross(flat), self.mlp(flat)], 1))

    def step(self, batch: dict) -> None:
        inputs = self.get_inputs(batch)
        embedded = self.embedding(inputs)
        with self.set_up.autocast():
            logits = (self._compiled if self.set_up.compiled else self._dense_part)(embedded).float()
        if self.is_deepfm:
            logits = logits + self.machine.lr_layer(inputs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, self.get_labels(batch)).backward()
        with torch.sparse.check_sparse_tensor_invariants(False):
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    @staticmethod
    def prepare(label: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> tuple:
        columns = {f"{kind}{at}": each for kind, array in (("I", dense), ("C", ids)) for at, each in enumerate(array.T)}
        return ({name: torch.tensor(values) for name, values in (columns | {"label": label}).items()},)
