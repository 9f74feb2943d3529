"""The passes over the training text: one to learn the vocabulary, one to count what is left out."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from rayrec.data.blocks import encode_chunk
from rayrec.data.preparation import Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.models.seq2seq.tokens import TARGET, TOKEN, UNKNOWN
from rayrec.tasks.seq2seq.features.cells import sentences
from rayrec.tasks.seq2seq.features.encoder import TextEncoder
from rayrec.tasks.seq2seq.features.vocabulary import learn_vocabulary

_MOST_UNKNOWN = 0.5
_Count = Callable[[TextEncoder, pa.Table], Counter[str]]


def survey(source: Source, encoder: TextEncoder, rejects: Rejects, run: RunWork) -> Prepared:
    """If `encoder` has a vocabulary, it is kept."""

    def total(count: _Count) -> Counter[str]:
        counts: Counter[str] = Counter()
        for part, bad_rows in run([partial(_count_group, count, encoder, group) for group in source.groups(0)]):
            rejects.add(bad_rows)
            counts.update(part)
        return counts

    inherited = encoder.vocabulary
    vocabulary = inherited or learn_vocabulary(encoder.features.vocabulary, total(_words))
    encoder = replace(encoder, vocabulary=vocabulary)
    left_out = total(_reasons)
    unknown = left_out.pop("unknown_tokens", 0) / max(1, left_out.pop("tokens", 0))
    if inherited and encoder.features.vocabulary.kind != "ids" and unknown > _MOST_UNKNOWN:
        raise UserError(
            f"The vocabulary of train.init_from lacks {unknown:.0%} of the target tokens in {source.name}, and it does "
            "not grow. Pre-train on the text of both sides."
        )
    if left_out.pop("rows", 0) == left_out.total():
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in (+left_out).items())
        raise UserError(
            f"Nothing in {source.name} can be trained on ({reasons}). See features.max_length and, for pre-training, "
            "features.masking.min_length."
        )
    return Prepared(vocabulary.to_arrays(), [], dict(sorted((+left_out).items())))


def _count_group(count: _Count, encoder: TextEncoder, group: SplitGroup) -> Iterator[tuple[Counter[str], list[BadRow]]]:
    for split in group.splits:
        for chunk in split.reader.chunks(split.number):
            encoded = encode_chunk(chunk, split.reader.name, group.encoder)
            yield count(encoder, encoded.table), encoded.bad_rows[: group.config.max_bad_rows + 1]


def _words(encoder: TextEncoder, table: pa.Table) -> Counter[str]:
    return Counter(" ".join(text for name in encoder.columns for text in sentences(table[name], name)[0]).split())


def _reasons(encoder: TextEncoder, table: pa.Table) -> Counter[str]:
    rows = encoder.examples(table)[0]
    written = rows["decoder"].values[:, TARGET] if "decoder" in rows else rows["source"].values[:, TOKEN]
    counts = {"rows": len(table), "tokens": len(written), "unknown_tokens": int((written == UNKNOWN).sum())}
    return Counter(counts | {reason: int(mask.sum()) for reason, mask in encoder.left_out(rows).items()})
