"""The `model` section of a sequence-to-sequence model."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from rayrec.settings import Dropout, Settings
from rayrec.tasks.seq2seq.features.config import MAX_TOKENS

_Layers = Annotated[int, Field(ge=1, le=128)]
_Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class TransformerConfig(Settings):
    name: Literal["transformer"] = "transformer"
    dim: Annotated[int, Field(ge=4, le=16_384, multiple_of=2)] = 512
    """The width of token vectors and of every layer."""
    encoder_layers: _Layers = 6
    """Each has self-attention and a feed-forward block."""
    decoder_layers: _Layers = 6
    """Each also attends to the encoder."""
    heads: Annotated[int, Field(ge=1)] = 8
    """Of each attention."""
    feed_forward: Annotated[int, Field(ge=1, le=65_536)] = 2048
    """The width inside a feed-forward block."""
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    """Of the feed-forward blocks."""
    ngram: Annotated[int, Field(ge=0, le=8)] = 2
    """ProphetNet's predicting streams: stream n cannot see the last n tokens. 0 is the plain Transformer of MASS."""
    ngram_loss: bool = True
    """False trains only the first stream, which is the one that decodes."""
    norm: Literal["auto", "before", "after"] = "auto"
    """Where a block's LayerNorm is. `auto` is after it with streams, as in ProphetNet, and else before."""
    max_positions: _Length = 256
    """With streams, positions are learned, and later ones share the last. Without, they are sinusoids."""
    dropout: Dropout = 0.1
    """On the embeddings and on each block's output."""
    attention_dropout: Dropout = 0.1
    """On the weights of attention."""
    activation_dropout: Dropout = 0
    """Inside the feed-forward blocks."""
    init_range: PositiveFloat | None = None
    """The standard deviation of the first weights. By default Xavier's, with positions that start as sinusoids."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The probability that is spread over all tokens; without streams, over all but the right one."""
    beam_width: Annotated[int, Field(ge=1, le=1024)] = 5
    """1 is greedy decoding."""
    length_penalty: Annotated[float, Field(ge=0, le=10)] = 1
    """Beam search ends by dividing each log-probability by ((5 + length) / 6) to this power."""
    max_decode_length: _Length | None = None
    """The most tokens that are written, counting `</s>`. By default `features.max_length`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % self.heads:
            raise ValueError("dim must be a multiple of heads")
        return self

    @property
    def norm_before(self) -> bool:
        return self.norm == "before" or (self.norm == "auto" and not self.ngram)

    @property
    def trained_streams(self) -> int:
        return self.ngram if self.ngram_loss else self.decoding_streams

    @property
    def decoding_streams(self) -> int:
        return min(self.ngram, 1)
