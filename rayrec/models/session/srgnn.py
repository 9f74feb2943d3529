"""SR-GNN: Wu et al., "Session-based Recommendation with Graph Neural Networks", AAAI 2019.

The gates follow the paper's equations, where the reset gate acts before the product; the authors' code has it after.
Propagation steps share their weights. Graphs come as lists of edges, not as padded adjacency matrices.
"""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import normalize

from rayrec.models.session import Clicks, SessionModel, SessionModelConfig


class SRGNNConfig(SessionModelConfig):
    needs_graphs: ClassVar[bool] = True

    name: Literal["srgnn"] = "srgnn"
    steps: Annotated[int, Field(ge=0, le=64)] = 1
    """Of propagation over the session's graph."""

    def build(self, num_items: int, max_length: int) -> SessionModel:
        return SRGNN(self, num_items)


class SRGNN(SessionModel):
    def __init__(self, config: SRGNNConfig, num_items: int) -> None:
        super().__init__()
        dim, self.steps = config.dim, config.steps
        self.items = nn.Embedding(num_items, dim)
        self.messages = nn.Linear(dim, 2 * dim)  # along incoming edges, and along outgoing ones
        self.gates_from_messages = nn.Linear(2 * dim, 3 * dim)
        self.gates_from_state = nn.Linear(dim, 2 * dim, bias=False)
        self.candidate_from_state = nn.Linear(dim, dim, bias=False)
        self.attend_click, self.attend_last = nn.Linear(dim, dim), nn.Linear(dim, dim, bias=False)
        self.attention = nn.Linear(dim, 1, bias=False)
        self.output = nn.Linear(2 * dim, dim, bias=False)
        for weight in self.parameters():
            nn.init.uniform_(weight, -(dim**-0.5), dim**-0.5)

    def forward(self, clicks: Clicks) -> torch.Tensor:
        assert clicks.nodes is not None and clicks.edge_weights is not None
        # A node's state is kept at the first click on its item.
        own = torch.arange(len(clicks.items), device=clicks.items.device) - clicks.positions + clicks.nodes
        following, states = own.roll(-1), self.items(clicks.items)
        in_weights, out_weights = clicks.edge_weights.split(1, dim=1)
        for _ in range(self.steps):
            to_follower, to_leader = self.messages(states).chunk(2, dim=1)
            incoming = _sum_at(following, in_weights * to_follower.index_select(0, own), len(own))
            outgoing = _sum_at(own, out_weights * to_leader.index_select(0, following), len(own))
            states = self._gated(states, torch.cat([incoming, outgoing], dim=1))
        states = states.index_select(0, own)
        last = states.index_select(0, clicks.wanted)
        both = self.attend_click(states) + self.attend_last(last).index_select(0, clicks.sessions)
        whole = _sum_at(clicks.sessions, self.attention(both.sigmoid()) * states, len(last))
        return self.output(torch.cat([whole, last], dim=1))

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """Every click holds its node's state, and edges lead to a node's last click."""
        real, states = ages >= 0, self.items(items)
        pairs = real[:, :, None] & real[:, None]
        same = ((items[:, :, None] == items[:, None]) & pairs).to(states)
        follows = ((ages[:, :, None] == ages[:, None] + 1) & pairs).to(states)
        edges = (same @ follows @ same).clamp(max=1)
        is_last = (same * (ages[:, :, None] > ages[:, None])).sum(2)[:, None] == 0
        leaders, followers = (normalize(each * is_last, p=1, dim=2) for each in (edges.mT, edges))
        for _ in range(self.steps):
            to_follower, to_leader = self.messages(states).chunk(2, dim=2)
            states = self._gated(states, torch.cat([leaders @ to_follower, followers @ to_leader], dim=2))
        last = (states * (ages == 0)[:, :, None]).sum(1)
        weights = self.attention((self.attend_click(states) + self.attend_last(last)[:, None]).sigmoid())
        return self.output(torch.cat([(weights * states * real[:, :, None]).sum(1), last], dim=1))

    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        return self.items.weight if items is None else self.items(items)

    def _gated(self, states: torch.Tensor, messages: torch.Tensor) -> torch.Tensor:
        dim = states.shape[-1]
        gates, candidate = self.gates_from_messages(messages).split([2 * dim, dim], dim=-1)
        update, reset = (gates + self.gates_from_state(states)).sigmoid().chunk(2, dim=-1)
        candidate = (candidate + self.candidate_from_state(reset * states)).tanh()
        return states + update * (candidate - states)


def _sum_at(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros((count, values.shape[1])).index_add(0, index, values)
