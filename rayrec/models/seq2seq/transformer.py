"""An encoder-decoder Transformer with one table of token vectors for both inputs and the output.

With predicting streams it is ProphetNet (Qi et al., 2020): learned positions, a relative bias in the decoder, and
streams that share the decoder's weights. Without, it is the Transformer of MASS (Song et al., 2019), with sinusoids.
Keys and values have no bias: the softmax cancels the one, and the output layer's bias does the work of the other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayrec.models.seq2seq.config import TransformerConfig
from rayrec.models.seq2seq.packing import DecoderInput, EncoderInput
from rayrec.ops.attention import AttentionLayout, attend, widened
from rayrec.ops.attention_cpu import NUM_BUCKETS
from rayrec.ops.dropout import add_dropped, dropout
from rayrec.ops.matmul import Linear, for_products

Recall = Callable[[torch.Tensor], torch.Tensor]
"""From a layer's new keys and values to all of them, as a cache gives them."""
_ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Block(nn.Module):
    """A residual connection with its dropout and LayerNorm."""

    def __init__(self, config: TransformerConfig, inner: int) -> None:
        super().__init__()
        self.config, self.norm, self.output = config, nn.LayerNorm(config.dim), Linear(inner, config.dim)

    def enter(self, x: torch.Tensor) -> torch.Tensor:
        return for_products(self.norm(x) if self.config.norm_before else x)

    def leave(self, x: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
        x = add_dropped(x, self.output(inner), self.config.dropout * self.training)
        return x if self.config.norm_before else self.norm(x)


class FeedForward(Block):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, config.feed_forward)
        self.input = Linear(config.dim, config.feed_forward)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = _ACTIVATIONS[self.config.activation](self.input(self.enter(x)))
        return self.leave(x, dropout(inner, self.config.activation_dropout * self.training))


class Attention(Block):
    def __init__(self, config: TransformerConfig, relative: bool = False) -> None:
        super().__init__(config, config.dim)
        self.queries = Linear(config.dim, config.dim + relative * config.heads * NUM_BUCKETS)
        self.memory = Linear(config.dim, 2 * config.dim, bias=False)

    def to_itself(
        self,
        x: torch.Tensor,
        pattern: AttentionLayout,
        wanted: torch.Tensor | None = None,
        recall: Recall | None = None,
    ) -> torch.Tensor:
        """Every row is a key, but only the `wanted` ones ask, and go on."""
        entered = self.enter(x)
        memory = widened(self.memory(entered))
        if wanted is not None:
            x, entered = x.index_select(0, wanted), entered.index_select(0, wanted)
        return self._attend(x, entered, recall(memory) if recall else memory, pattern)

    def to_source(self, x: torch.Tensor, memory: torch.Tensor, pattern: AttentionLayout) -> torch.Tensor:
        return self._attend(x, self.enter(x), memory, pattern)

    def _attend(
        self, x: torch.Tensor, entered: torch.Tensor, memory: torch.Tensor, pattern: AttentionLayout
    ) -> torch.Tensor:
        chance = self.config.attention_dropout * self.training
        return self.leave(x, attend(self.queries(entered), memory, pattern, self.config.heads, chance))


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.own = Attention(config, relative=decodes and config.ngram > 0)
        if decodes:
            self.source = Attention(config)
        self.feed_forward = FeedForward(config)


class Stack(nn.Module):
    """The encoder's or the decoder's weights, and its way from token vectors to the first layer."""

    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.config, depth = config, config.decoder_layers if decodes else config.encoder_layers
        self.layers: Any = nn.ModuleList(Layer(config, decodes) for _ in range(depth))
        self.last_norm = nn.LayerNorm(config.dim) if config.norm_before else nn.Identity()
        if config.ngram:
            self.positions = nn.Embedding(config.max_positions + decodes, config.dim)  # streams look one ahead
            self.first_norm = nn.LayerNorm(config.dim)

    def embed(self, vectors: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if self.config.ngram:
            x = self.first_norm(vectors + self.positions(positions.clamp(max=self.positions.num_embeddings - 1)))
        else:
            x = vectors * self.config.dim**0.5 + _sinusoids(positions, vectors)
        return dropout(x, self.config.dropout * self.training)


class Transformer(nn.Module):
    """A token's logit is the dot product of a state with its row of `tokens`."""

    def __init__(self, config: TransformerConfig, num_tokens: int) -> None:
        super().__init__()
        self.config, self.tokens = config, nn.Embedding(num_tokens, config.dim)
        self.encoder, self.decoder = Stack(config, decodes=False), Stack(config, decodes=True)
        if config.ngram:
            self.streams = nn.Embedding(config.ngram, config.dim)
        self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        config = self.config
        for module in self.modules():
            if isinstance(module, Linear) and not config.init_range:
                nn.init.xavier_uniform_(module.weight)
            elif isinstance(module, Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.init_range or config.dim**-0.5)
            if isinstance(module, Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        for stack in (self.encoder, self.decoder) if config.ngram and not config.init_range else ():
            table = stack.positions.weight
            table.copy_(_sinusoids(torch.arange(len(table)), table) * config.dim**-0.5)

    def forward(self, source: EncoderInput, target: DecoderInput) -> torch.Tensor:
        """States [wanted, dim]."""
        return self.decode(target, self.encode(source))

    def encode(self, source: EncoderInput) -> list[torch.Tensor]:
        """The source's keys and values [rows, 2 dim] for each layer of the decoder."""
        x = self.encoder.embed(self.tokens(source.tokens), source.positions)
        for layer in self.encoder.layers:
            x = layer.feed_forward(layer.own.to_itself(x, source.pattern))
        x = for_products(self.encoder.last_norm(x))
        return [widened(layer.source.memory(x)) for layer in self.decoder.layers]

    def decode(
        self, target: DecoderInput, memories: Sequence[torch.Tensor], caches: Sequence[Recall] | None = None
    ) -> torch.Tensor:
        x = self.tokens(target.tokens)
        if self.config.ngram:
            x = x.where(target.streams[:, None] == 0, self.streams((target.streams - 1).clamp(min=0)))
        x = self.decoder.embed(x, target.positions)
        for at, layer in enumerate(self.decoder.layers):
            is_last = at == len(memories) - 1
            patterns, wanted = (target.wanted_patterns, target.wanted) if is_last else (target.patterns, None)
            x = layer.own.to_itself(x, patterns.own, wanted, caches[at] if caches else None)
            x = layer.feed_forward(layer.source.to_source(x, memories[at], patterns.source))
        return self.decoder.last_norm(x)


def _sinusoids(positions: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None] * torch.logspace(0, -4, like.shape[1] // 2, dtype=like.dtype, device=like.device)
    return torch.cat([angles.sin(), angles.cos()], 1)
