"""SR-GNN: Wu et al., "Session-based Recommendation with Graph Neural Networks", AAAI 2019.

The gates follow the paper's equations, where the reset gate acts before the product; the authors' code has it after.
Propagation steps share their weights. Graphs come as lists of edges, not as padded adjacency matrices.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import normalize

from rayrec.models.session import Clicks, InputSizes, PaddedClicks, SequenceModel, SequenceModelConfig, sum_by_index


class SRGNNConfig(SequenceModelConfig):
    """The `model` section of SR-GNN."""

    needs_graphs: ClassVar[bool] = True

    name: Literal["srgnn"] = "srgnn"
    steps: Annotated[int, Field(ge=0, le=64)] = 1
    """The number of propagation steps over the session's graph."""

    def build(self, sizes: InputSizes) -> SequenceModel:
        return SRGNN(self)


class SRGNN(SequenceModel):
    """A gated graph network over the items of a session, read out by attention from its last click."""

    def __init__(self, config: SRGNNConfig) -> None:
        super().__init__()
        dim = config.dim
        self.steps = config.steps
        self.messages = nn.Linear(dim, 2 * dim)  # along incoming edges, and along outgoing ones
        self.gates_from_messages = nn.Linear(2 * dim, 3 * dim)
        self.gates_from_state = nn.Linear(dim, 2 * dim, bias=False)
        self.candidate_from_state = nn.Linear(dim, dim, bias=False)
        self.attend_click = nn.Linear(dim, dim)
        self.attend_last = nn.Linear(dim, dim, bias=False)
        self.attention = nn.Linear(dim, 1, bias=False)
        self.output = nn.Linear(2 * dim, dim, bias=False)
        for weight in self.parameters():
            nn.init.uniform_(weight, -(dim**-0.5), dim**-0.5)

    def forward(self, clicks: Clicks, vectors: torch.Tensor) -> torch.Tensor:
        assert clicks.nodes is not None and clicks.edge_weights is not None
        num_clicks = len(clicks.items)
        # A node's state is kept at the first click on its item.
        nodes = torch.arange(num_clicks, device=clicks.items.device) - clicks.positions + clicks.nodes
        next_nodes = nodes.roll(-1)
        in_weights, out_weights = clicks.edge_weights.split(1, dim=1)

        def along_edges(to_next: torch.Tensor, to_previous: torch.Tensor) -> list[torch.Tensor]:
            incoming = sum_by_index(next_nodes, in_weights * to_next.index_select(0, nodes), num_clicks)
            outgoing = sum_by_index(nodes, out_weights * to_previous.index_select(0, next_nodes), num_clicks)
            return [incoming, outgoing]

        states = self._propagate(vectors, along_edges).index_select(0, nodes)
        last = states.index_select(0, clicks.wanted)
        attended = self._attend(states, last, lambda queries: queries.index_select(0, clicks.sessions))
        return self.output(torch.cat([sum_by_index(clicks.sessions, attended, len(last)), last], dim=1))

    def forward_padded(self, clicks: PaddedClicks, vectors: torch.Tensor) -> torch.Tensor:
        ages = clicks.ages
        is_click = ages >= 0
        incoming, outgoing = _adjacency(clicks.items, ages, vectors.dtype)
        states = self._propagate(vectors, lambda to_next, to_previous: [incoming @ to_next, outgoing @ to_previous])
        last = (states * (ages == 0)[:, :, None]).sum(1)
        attended = self._attend(states, last, lambda queries: queries[:, None])
        return self.output(torch.cat([(attended * is_click[:, :, None]).sum(1), last], dim=1))

    def _propagate(
        self, states: torch.Tensor, along_edges: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]
    ) -> torch.Tensor:
        """The nodes' states after all steps. `along_edges` sums the messages that reach each node, by direction."""
        for _ in range(self.steps):
            to_next, to_previous = self.messages(states).chunk(2, dim=-1)
            states = self._gated_update(states, torch.cat(along_edges(to_next, to_previous), dim=-1))
        return states

    def _attend(
        self, states: torch.Tensor, last: torch.Tensor, to_clicks: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Each click's state times its attention weight. `to_clicks` gives each click the row of its session."""
        hidden = self.attend_click(states) + to_clicks(self.attend_last(last))
        return self.attention(hidden.sigmoid()) * states

    def _gated_update(self, states: torch.Tensor, messages: torch.Tensor) -> torch.Tensor:
        """One GRU step, with the messages [..., 2 dim] as its input."""
        dim = states.shape[-1]
        gates, candidate = self.gates_from_messages(messages).split([2 * dim, dim], dim=-1)
        update, reset = (gates + self.gates_from_state(states)).sigmoid().chunk(2, dim=-1)
        candidate = (candidate + self.candidate_from_state(reset * states)).tanh()
        return states + update * (candidate - states)


def _adjacency(items: torch.Tensor, ages: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalised incoming and outgoing edges of padded sessions, each [sessions, length, length].

    Every click holds its node's state. A node is read at its last click, so that it counts once.
    """
    is_click = ages >= 0
    both_clicks = is_click[:, :, None] & is_click[:, None]
    same_item = ((items[:, :, None] == items[:, None]) & both_clicks).to(dtype)
    follows = ((ages[:, :, None] == ages[:, None] + 1) & both_clicks).to(dtype)
    edges = (same_item @ follows @ same_item).clamp(max=1)
    is_last = (same_item * (ages[:, :, None] > ages[:, None])).sum(2)[:, None] == 0
    return normalize(edges.mT * is_last, p=1, dim=2), normalize(edges * is_last, p=1, dim=2)
