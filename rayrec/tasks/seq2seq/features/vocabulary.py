"""Text into token ids and back. One vocabulary serves both sides."""

import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from typing import Any

import numpy as np

from rayrec.data.preparation import FittedState
from rayrec.errors import UserError, import_extra
from rayrec.models.seq2seq.tokens import END, MASK, PAD, SPECIAL_TOKENS, START, UNKNOWN
from rayrec.tasks.seq2seq.features.config import VocabularyConfig

_MOST_WORDS = 10**6  # that SentencePiece learns from


@dataclass(frozen=True)
class Vocabulary(ABC):
    """A tokenizer, defined wholly by the bytes that are stored with the model."""

    content: bytes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """The token ids of each sentence, without `</s>`. Text that spells a special token is ordinary text."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def to_arrays(self) -> FittedState:
        return {"vocabulary": np.frombuffer(self.content, np.uint8)}


class Words(Vocabulary):
    """A token for each whole word. The content has one word a line, the commonest first."""

    @cached_property
    def _words(self) -> list[str]:
        return [*SPECIAL_TOKENS, *self.content.decode().split("\n")]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: id_ for id_, word in enumerate(self._words) if id_ > MASK}

    def __len__(self) -> int:
        return len(self._words)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        find = self._ids.get
        return [[find(word, UNKNOWN) for word in sentence.split()] for sentence in sentences]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self._words[id_] for id_ in ids)


class SentencePieces(Vocabulary):
    """Tokens for parts of words. The content is a SentencePiece model."""

    @cached_property
    def _model(self) -> Any:
        return import_extra("sentencepiece", "text").SentencePieceProcessor(model_proto=self.content)

    def __len__(self) -> int:
        return len(self._model)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(sentences), num_threads=1) if sentences else []

    def decode(self, ids: list[int]) -> str:
        return " ".join(self._model.decode(ids).split()) if ids else ""


class Numbers(Vocabulary):
    """The vocabulary of examples that are ids already: a token is written as its id. The content is its size."""

    def __len__(self) -> int:
        return int(self.content)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return [list(map(int, sentence.split())) for sentence in sentences]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


def known_vocabulary(config: VocabularyConfig, fitted_state: FittedState) -> Vocabulary | None:
    """The vocabulary that the config or the fitted state gives, or None if it has yet to be learned."""
    if config.kind == "ids":
        return Numbers(b"%d" % config.size)
    if not fitted_state:
        return None
    content = fitted_state["vocabulary"].tobytes()
    return Words(content) if config.kind == "words" else SentencePieces(content)


def learn_vocabulary(config: VocabularyConfig, counts: Counter[str]) -> Vocabulary:
    """Learn a vocabulary from how often each word occurs, so that the order of the text does not matter."""
    most = config.size - len(SPECIAL_TOKENS) if config.kind == "words" else _MOST_WORDS
    common = (word for word, count in counts.items() if count >= config.min_count)
    words = nsmallest(most, common, key=lambda word: (-counts[word], word))
    if not words:
        raise UserError(f"No word in data.train reaches a count of {config.min_count}, so there is no vocabulary.")
    if config.kind == "words":
        return Words("\n".join(words).encode())
    return _learn_sentencepiece(config, {word: counts[word] for word in words})


def _learn_sentencepiece(config: VocabularyConfig, counts: dict[str, int]) -> SentencePieces:
    model = io.BytesIO()
    try:
        import_extra("sentencepiece", "text").SentencePieceTrainer.train(
            # The trainer would drop a word spelt like a special token, and with it perhaps the only "<".
            sentence_iterator=(f"{word.replace('<', '< ')}\t{count}" for word, count in counts.items()),
            input_format="tsv",
            model_writer=model,
            model_type="bpe",
            vocab_size=config.size,
            hard_vocab_limit=False,
            character_coverage=config.character_coverage,
            normalization_rule_name="identity",  # the model must be able to write what its targets hold
            pad_id=PAD,
            bos_id=START,
            eos_id=END,
            unk_id=UNKNOWN,
            unk_surface=SPECIAL_TOKENS[UNKNOWN],
            control_symbols=[SPECIAL_TOKENS[MASK]],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"The characters of data.train alone need features.vocabulary.size={needed[1]}. Raise it, or lower "
                "features.vocabulary.character_coverage."
            ) from None
        raise UserError(f"SentencePiece cannot learn a vocabulary from data.train: {error}") from None
    return SentencePieces(model.getvalue())
