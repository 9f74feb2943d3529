"""The `features` section of a sequence-to-sequence model."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rayrec.settings import Settings

MAX_TOKENS = 4096  # in a sequence that is scored; attention takes time with the square of it

_Chance = Annotated[float, Field(ge=0, le=1)]
_Name = Annotated[str, Field(min_length=1)]


class VocabularyConfig(Settings):
    kind: Literal["sentencepiece", "words", "ids"] = "sentencepiece"
    """Pieces of words (BPE), whole words, or none: with `ids`, rows hold the six token-id features."""
    size: Annotated[int, Field(gt=5, le=2**22)] = 8000
    """The most tokens, for both sides together and with the five special ones. With `ids`, one more than the last."""
    min_count: PositiveInt = 1
    """Rarer words get no token of their own."""
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 1
    """SentencePiece: the share of the text whose characters are known. 0.9995 suits Chinese and Japanese."""


class MaskingConfig(Settings):
    style: Literal["loose", "strict", "mass"] = "loose"
    """The decoder writes the hidden span: from one token earlier, exactly, or exactly and with noise on both sides."""
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of a sentence that the span hides."""
    length: PositiveInt | None = None
    """A span of this many tokens, in place of `ratio`."""
    whole_sentence: _Chance = 0
    """The chance that the span is the whole sentence."""
    min_length: PositiveInt = 10
    """Sentences of fewer tokens are left out of pre-training."""
    source_tokens: Annotated[float, Field(ge=0, lt=1)] = 0
    """In training on pairs, the chance that each source token is hidden."""


class TextFeatures(Settings):
    source: _Name = "source"
    """The column that is read, or the ending of its file: with `en`, the input `data/train` is `data/train.en`."""
    target: _Name = "target"
    """Likewise, what is to be written."""
    max_length: Annotated[int, Field(ge=2, le=MAX_TOKENS)] = 128
    """Examples with more tokens on either side, counting `</s>`, are left out of training, but still scored."""
    vocabulary: VocabularyConfig = VocabularyConfig()
    pretrain: bool = False
    """Train on plain text, by hiding a span of each sentence. See `masking`."""
    masking: MaskingConfig = MaskingConfig()
    read_masks: bool = True
    """With `ids`: whether the three `_padding` features say which tokens are real. If not, all but `<pad>` are."""
    bleu_tokenizer: Literal["13a", "none", "intl", "char", "zh"] = "13a"
    """sacrebleu's; `none` is for text that is tokenised already."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.source == self.target:
            raise ValueError("source and target must differ")
        if self.pretrain and self.vocabulary.kind == "ids":
            raise ValueError("pretrain masks plain text; token-id features are trained on with the masks they have")
        if self.pretrain and self.masking.min_length > self.max_length:
            raise ValueError("masking.min_length is above max_length")
        return self
