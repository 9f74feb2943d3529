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
from rayrec.ops.attention import AttentionLayout, attend, to_attention_dtype
from rayrec.ops.attention_kernels import NUM_BUCKETS
from rayrec.ops.dropout import add_dropped, dropout
from rayrec.ops.matmul import Linear, to_autocast_dtype

KeyValueCache = Callable[[torch.Tensor], torch.Tensor]
"""Takes a layer's keys and values of this step, and returns them together with those of the earlier steps."""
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
        self.config = config
        self.norm = nn.LayerNorm(config.dim)
        self.output = Linear(inner, config.dim)

    def enter(self, x: torch.Tensor) -> torch.Tensor:
        """The block's input, from the residual stream `x` [rows, dim]."""
        return to_autocast_dtype(self.norm(x) if self.config.norm_before else x)

    def leave(self, x: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
        """The residual stream `x` with the block's result added, which is projected from `inner`."""
        x = add_dropped(x, self.output(inner), _rate(self, self.config.dropout))
        return x if self.config.norm_before else self.norm(x)


class FeedForward(Block):
    """A block of two linear layers with an activation between them."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, config.feed_forward)
        self.input = Linear(config.dim, config.feed_forward)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = _ACTIVATIONS[self.config.activation](self.input(self.enter(x)))
        return self.leave(x, dropout(inner, _rate(self, self.config.activation_dropout)))


class Attention(Block):
    """A block of multi-head attention. With `relative` it has ProphetNet's relative position bias."""

    def __init__(self, config: TransformerConfig, relative: bool = False) -> None:
        super().__init__(config, config.dim)
        num_biases = config.heads * NUM_BUCKETS if relative else 0  # a query brings its own bias for each distance
        self.queries = Linear(config.dim, config.dim + num_biases)
        self.memory = Linear(config.dim, 2 * config.dim, bias=False)

    def to_itself(
        self,
        x: torch.Tensor,
        layout: AttentionLayout,
        wanted: torch.Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> torch.Tensor:
        """Self-attention. Every row is a key, but if `wanted` is given only those rows are queries and are returned."""
        entered = self.enter(x)
        memory = to_attention_dtype(self.memory(entered))
        if wanted is not None:
            x = x.index_select(0, wanted)
            entered = entered.index_select(0, wanted)
        return self._attend(x, entered, cache(memory) if cache else memory, layout)

    def to_source(self, x: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout) -> torch.Tensor:
        """Cross-attention to the source's keys and values, `memory` [source rows, 2 dim]."""
        return self._attend(x, self.enter(x), memory, layout)

    def _attend(
        self, x: torch.Tensor, entered: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout
    ) -> torch.Tensor:
        rate = _rate(self, self.config.attention_dropout)
        return self.leave(x, attend(self.queries(entered), memory, layout, self.config.heads, rate))


class Layer(nn.Module):
    """The blocks of one layer: self-attention (`own`), cross-attention in a decoder, and feed-forward."""

    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.own = Attention(config, relative=decodes and config.ngram > 0)
        if decodes:
            self.source = Attention(config)
        self.feed_forward = FeedForward(config)


class Stack(nn.Module):
    """The layers and the position embeddings of the encoder or of the decoder."""

    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.config = config
        depth = config.decoder_layers if decodes else config.encoder_layers
        self.layers: Any = nn.ModuleList(Layer(config, decodes) for _ in range(depth))
        self.last_norm = nn.LayerNorm(config.dim) if config.norm_before else nn.Identity()
        if config.ngram:
            num_positions = config.max_positions + 1 if decodes else config.max_positions  # streams look one ahead
            self.positions = nn.Embedding(num_positions, config.dim)
            self.first_norm = nn.LayerNorm(config.dim)

    def embed(self, vectors: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The first layer's input, from token vectors [rows, dim] and their positions [rows]."""
        if self.config.ngram:
            x = self.first_norm(vectors + self.positions(positions.clamp(max=self.positions.num_embeddings - 1)))
        else:
            x = vectors * self.config.dim**0.5 + _sinusoids(positions, vectors)
        return dropout(x, _rate(self, self.config.dropout))


class Transformer(nn.Module):
    """The encoder and the decoder. A token's logit is the dot product of a decoder state with its row of `tokens`."""

    def __init__(self, config: TransformerConfig, num_tokens: int) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(num_tokens, config.dim)
        self.encoder = Stack(config, decodes=False)
        self.decoder = Stack(config, decodes=True)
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
        if config.ngram and not config.init_range:
            for stack in (self.encoder, self.decoder):
                table = stack.positions.weight
                table.copy_(_sinusoids(torch.arange(len(table)), table) * config.dim**-0.5)

    def forward(self, source: EncoderInput, target: DecoderInput) -> torch.Tensor:
        """The decoder's states for the wanted rows, [wanted, dim]."""
        return self.decode(target, self.encode(source))

    def encode(self, source: EncoderInput) -> list[torch.Tensor]:
        """The source's keys and values [rows, 2 dim] for each layer of the decoder."""
        x = self.encoder.embed(self.tokens(source.tokens), source.positions)
        for layer in self.encoder.layers:
            x = layer.feed_forward(layer.own.to_itself(x, source.layout))
        x = to_autocast_dtype(self.encoder.last_norm(x))
        return [to_attention_dtype(layer.source.memory(x)) for layer in self.decoder.layers]

    def decode(
        self, target: DecoderInput, memories: Sequence[torch.Tensor], caches: Sequence[KeyValueCache] | None = None
    ) -> torch.Tensor:
        """The states [wanted, dim], given what `encode` returned and, while decoding, a cache for each layer."""
        x = self.tokens(target.tokens)
        if self.config.ngram:
            x = x.where(target.streams[:, None] == 0, self.streams((target.streams - 1).clamp(min=0)))
        x = self.decoder.embed(x, target.positions)
        for index, layer in enumerate(self.decoder.layers):
            is_last = index == len(memories) - 1
            layouts = target.wanted_layouts if is_last else target.layouts
            wanted = target.wanted if is_last else None
            x = layer.own.to_itself(x, layouts.own, wanted, caches[index] if caches else None)
            x = layer.feed_forward(layer.source.to_source(x, memories[index], layouts.source))
        return self.decoder.last_norm(x)


def _rate(module: nn.Module, rate: float) -> float:
    """A dropout rate as it applies now: 0 outside training."""
    return rate if module.training else 0.0


def _sinusoids(positions: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Sinusoidal position vectors [positions, dim], of the width, type and device of `like`."""
    angles = positions[:, None] * torch.logspace(0, -4, like.shape[1] // 2, dtype=like.dtype, device=like.device)
    return torch.cat([angles.sin(), angles.cos()], 1)
