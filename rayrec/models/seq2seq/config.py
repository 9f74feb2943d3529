"""The `model` section of a sequence-to-sequence model."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from rayrec.key_policy import FREE_ON_WARM_START, FREE_WHEN_SCORING
from rayrec.settings import Dropout, Settings

MAX_TOKENS = 4096
"""The most tokens in a sequence that is scored. Attention takes time with the square of it."""

_Layers = Annotated[int, Field(ge=1, le=128)]
_Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class TransformerConfig(Settings):
    """The shape, the loss and the decoding of the Transformer."""

    name: Literal["transformer"] = "transformer"
    dim: Annotated[int, Field(ge=4, le=16_384, multiple_of=2)] = 512
    """The width of token vectors and of every layer."""
    encoder_layers: _Layers = 6
    """The encoder's layers, each with self-attention and a feed-forward block."""
    decoder_layers: _Layers = 6
    """The decoder's layers, each of which also attends to the encoder."""
    heads: Annotated[int, Field(ge=1)] = 8
    """The number of heads in each attention block."""
    feed_forward: Annotated[int, Field(ge=1, le=65_536)] = 2048
    """The width inside a feed-forward block."""
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    """The activation function of the feed-forward blocks."""
    ngram: Annotated[int, Field(ge=0, le=8)] = 2
    """The number of ProphetNet's predicting streams. Stream n cannot see the last n tokens. 0 gives the plain
    Transformer of MASS."""
    ngram_loss: Annotated[bool, FREE_ON_WARM_START] = True
    """Whether all streams are trained. With false only the first is, which is the one that decodes."""
    norm: Literal["auto", "before", "after"] = "auto"
    """Whether a block's LayerNorm comes before or after it. `auto` puts it after with streams, as in ProphetNet, and
    before without them."""
    max_positions: _Length = 256
    """The number of learned positions in a model with streams. Later positions share the last. Without streams,
    positions are sinusoids."""
    dropout: Dropout = 0.1
    """The dropout rate on the embeddings and on each block's output."""
    attention_dropout: Dropout = 0.1
    """The dropout rate on the weights of attention."""
    activation_dropout: Dropout = 0
    """The dropout rate inside the feed-forward blocks."""
    init_range: Annotated[PositiveFloat | None, FREE_ON_WARM_START] = None
    """The standard deviation of the first weights. By default it is Xavier's, and positions start as sinusoids."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1), FREE_ON_WARM_START] = 0.1
    """The probability that is spread over all tokens or, without streams, over all but the right one."""
    beam_width: Annotated[int, Field(ge=1, le=1024), FREE_ON_WARM_START, FREE_WHEN_SCORING] = 5
    """The number of hypotheses that beam search keeps. 1 is greedy decoding."""
    length_penalty: Annotated[float, Field(ge=0, le=10), FREE_ON_WARM_START, FREE_WHEN_SCORING] = 1
    """Beam search ends by dividing each log-probability by ((5 + length) / 6) to this power."""
    max_decode_length: Annotated[_Length | None, FREE_ON_WARM_START, FREE_WHEN_SCORING] = None
    """The most tokens that are written, counting `</s>`. By default it is `features.max_length`."""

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
        """How many predicting streams the loss covers."""
        return self.ngram if self.ngram_loss else self.decoding_streams

    @property
    def decoding_streams(self) -> int:
        """How many predicting streams decoding computes: the first, if there is one."""
        return min(self.ngram, 1)
