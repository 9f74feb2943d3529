"""The passes over the training text: one to learn the vocabulary, one to count what is left out."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from rayrec.data.passes import EncodedChunk, map_chunks
from rayrec.data.preparation import Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.models.seq2seq.tokens import TARGET, TOKEN, UNKNOWN
from rayrec.tasks.seq2seq.features.cells import sentences
from rayrec.tasks.seq2seq.features.encoder import TextEncoder
from rayrec.tasks.seq2seq.features.vocabulary import learn_vocabulary

_MOST_UNKNOWN = 0.5


@dataclass
class _ExampleCounts:
    """How many examples and target tokens some text has, and how many of the examples are left out, by reason."""

    rows: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_ExampleCounts") -> None:
        self.rows += other.rows
        self.tokens += other.tokens
        self.unknown_tokens += other.unknown_tokens
        self.left_out.update(other.left_out)


def survey(source: Source, encoder: TextEncoder, rejects: Rejects, run: RunWork) -> Prepared:
    """Learn a vocabulary unless `encoder` has one, and count the examples that training will leave out."""
    vocabulary = encoder.vocabulary
    is_inherited = vocabulary is not None
    if vocabulary is None:
        word_counts: Counter[str] = Counter()
        for counts in map_chunks(partial(_count_words, encoder), [source], rejects, run):
            word_counts.update(counts)
        vocabulary = learn_vocabulary(encoder.features.vocabulary, word_counts)

    total = _ExampleCounts()
    for part in map_chunks(partial(_count_examples, replace(encoder, vocabulary=vocabulary)), [source], rejects, run):
        total.add(part)
    left_out = {reason: count for reason, count in total.left_out.items() if count}
    unknown = total.unknown_tokens / max(1, total.tokens)
    if is_inherited and encoder.features.vocabulary.kind != "ids" and unknown > _MOST_UNKNOWN:
        raise UserError(
            f"The vocabulary of train.init_from lacks {unknown:.0%} of the target tokens in {source.name}, and it does "
            "not grow. Pre-train on the text of both sides."
        )
    if total.rows == sum(left_out.values()):
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in left_out.items())
        raise UserError(
            f"Nothing in {source.name} can be trained on ({reasons}). See features.max_length and, for pre-training, "
            "features.masking.min_length."
        )
    return Prepared(vocabulary.to_arrays(), folders=[], left_out=dict(sorted(left_out.items())))


def _count_words(encoder: TextEncoder, chunk: EncodedChunk) -> Counter[str]:
    texts = [text for name in encoder.columns for text in sentences(chunk.table[name], name)[0]]
    return Counter(" ".join(texts).split())


def _count_examples(encoder: TextEncoder, chunk: EncodedChunk) -> _ExampleCounts:
    rows, _ = encoder.examples(chunk.table)
    targets = rows["decoder"].values[:, TARGET] if "decoder" in rows else rows["source"].values[:, TOKEN]
    left_out = Counter({reason: int(mask.sum()) for reason, mask in encoder.left_out(rows).items()})
    return _ExampleCounts(len(chunk.table), len(targets), int((targets == UNKNOWN).sum()), left_out)
