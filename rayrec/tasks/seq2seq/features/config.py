"""The `features` section of a sequence-to-sequence model."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rayrec.key_policy import FREE_ON_WARM_START, FREE_WHEN_SCORING
from rayrec.models.seq2seq.config import MAX_TOKENS
from rayrec.settings import Settings

_Probability = Annotated[float, Field(ge=0, le=1)]
_BleuTokenizer = Literal["13a", "none", "intl", "char", "zh"]
_Name = Annotated[str, Field(min_length=1)]


class VocabularyConfig(Settings):
    """The `features.vocabulary` section: how text becomes tokens."""

    kind: Literal["sentencepiece", "words", "ids"] = "sentencepiece"
    """Tokens are pieces of words (BPE) or whole words. With `ids` there is no vocabulary, and rows hold the six
    token-id features."""
    size: Annotated[int, Field(gt=5, le=2**22)] = 8000
    """The most tokens, for both sides together and with the five special ones. With `ids` it is one more than the
    highest id."""
    min_count: PositiveInt = 1
    """Words that are rarer than this get no token of their own."""
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 1
    """The fraction of the text whose characters SentencePiece must know. 0.9995 suits Chinese and Japanese."""


class MaskingConfig(Settings):
    """The `features.masking` section: which tokens are hidden from the encoder in training."""

    style: Literal["loose", "strict", "mass"] = "loose"
    """How the decoder writes the hidden span: `loose` from one token earlier, `strict` exactly, and `mass` exactly
    and with noise on both sides."""
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The fraction of a sentence that the span hides."""
    length: PositiveInt | None = None
    """The number of tokens in the span, in place of `ratio`."""
    whole_sentence: _Probability = 0
    """The probability that the span is the whole sentence."""
    min_length: PositiveInt = 10
    """Sentences of fewer tokens are left out of pre-training."""
    source_tokens: Annotated[float, Field(ge=0, lt=1)] = 0
    """The probability that each source token is hidden, in training on pairs."""


class TextFeatures(Settings):
    """Where the two sides of an example are read from, and how they become tokens."""

    source: Annotated[_Name, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "source"
    """The column that the model reads, or the ending of its file. With `en`, the input `data/train` means
    `data/train.en`."""
    target: Annotated[_Name, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "target"
    """The column that the model learns to write, or the ending of its file."""
    max_length: Annotated[int, Field(ge=2, le=MAX_TOKENS), FREE_ON_WARM_START] = 128
    """Examples with more tokens on either side, counting `</s>`, are left out of training, but still scored."""
    vocabulary: VocabularyConfig = VocabularyConfig()
    pretrain: Annotated[bool, FREE_ON_WARM_START] = False
    """Whether the model trains on plain text, by hiding a span of each sentence. See `masking`."""
    masking: Annotated[MaskingConfig, FREE_ON_WARM_START] = MaskingConfig()
    read_masks: Annotated[bool, FREE_ON_WARM_START, FREE_WHEN_SCORING] = True
    """Whether the three `_padding` features of `ids` say which tokens are real. If not, all but `<pad>` are."""
    bleu_tokenizer: Annotated[_BleuTokenizer, FREE_ON_WARM_START, FREE_WHEN_SCORING] = "13a"
    """The tokenizer with which sacrebleu measures BLEU. `none` is for text that is tokenised already."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.source == self.target:
            raise ValueError("source and target must differ")
        if self.pretrain and self.vocabulary.kind == "ids":
            raise ValueError("pretrain masks plain text; token-id features are trained on with the masks they have")
        if self.pretrain and self.masking.min_length > self.max_length:
            raise ValueError("masking.min_length is above max_length")
        return self
