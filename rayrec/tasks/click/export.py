"""The export graph of a click model: from ids to scores, with its tables inside."""

from collections.abc import Sequence

import pyarrow as pa
import torch

from rayrec.tasks.click.objective import Head
from rayrec.tasks.export import Arrays, Tensors, are_close
from rayrec.tasks.features.batch import COLLECTION, pooled_inputs
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.fields import Fields
from rayrec.tasks.features.graph import FeatureGraph
from rayrec.tasks.network import Network


class ClickGraph(FeatureGraph):
    """Gives a score for each label."""

    def __init__(
        self, network: Network, features: ClickFeatures, fields: Fields, heads: Sequence[Head], with_histories: bool
    ) -> None:
        super().__init__(network, features, fields, COLLECTION)
        self.heads = heads
        self.with_histories = with_histories
        self.outputs = [head.score_key for head in heads]

    def forward(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        inputs = pooled_inputs(*self.looked_up(given, self.with_histories))
        outputs = self.dense_part(*inputs).reshape(-1, len(self.heads))
        return tuple(head.objective.link_in_graph(outputs[:, column]) for column, head in enumerate(self.heads))

    def agrees(self, outputs: Arrays, predicted: pa.Table) -> bool:
        """Compared in the units that the model learns, in which one tolerance suits a regression of any scale."""
        for head in self.heads:
            scores = outputs[head.score_key], predicted[head.score_key].to_numpy()
            if not are_close(*map(head.objective.targets, scores)):
                return False
        return True

    def spec(self) -> dict[str, object]:
        labels = self.features.labels
        of_labels = {"labels": [label.name for label in labels], "objectives": [label.objective for label in labels]}
        return of_labels | super().spec()
