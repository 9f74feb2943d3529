"""DeepFM and DCN-V2 from FuxiCTR's layers, trained by its own step. Its wheel holds the parts but not these models."""

import tempfile

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import CrossNetV2, FactorizationMachine, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel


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
        self._max_gradient_norm = 10.0
        self.compile("adam", "binary_crossentropy", 0.001)
        self.reset_parameters()

    def forward(self, batch: dict) -> dict:
        inputs = self.get_inputs(batch)
        embedded = self.embedding(inputs)
        flat = embedded.flatten(1)
        if self.is_deepfm:
            return {"y_pred": (self.machine(inputs, embedded) + self.mlp(flat)).sigmoid()}
        return {"y_pred": self.output(torch.cat([self.cross(flat), self.mlp(flat)], 1)).sigmoid()}

    @staticmethod
    def prepare(label: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> tuple:
        columns = {f"{kind}{at}": each for kind, array in (("I", dense), ("C", ids)) for at, each in enumerate(array.T)}
        return ({name: torch.tensor(values) for name, values in (columns | {"label": label}).items()},)
