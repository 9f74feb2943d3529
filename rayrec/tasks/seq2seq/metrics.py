"""BLEU by sacrebleu and ROUGE by rouge-score, as counts for each row, so that any split of the rows sums alike."""

import re
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from rayrec.data.rows import Rows
from rayrec.errors import import_extra
from rayrec.tasks.base import Metrics

ROUGES = ("rouge1", "rouge2", "rougeL")
# On ASCII it is rouge-score's own, which takes every other letter for a space.
_WORDS = SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))


class TextScorer:
    """Scores generated texts against their references."""

    def __init__(self, bleu_tokenizer: str) -> None:
        self._bleu = import_extra("sacrebleu", "text").BLEU(tokenize=bleu_tokenizer, effective_order=True, force=True)
        self._rouge = import_extra("rouge_score.rouge_scorer", "text").RougeScorer(ROUGES, tokenizer=_WORDS)

    def observe(self, generated: Sequence[str], references: Sequence[str]) -> Rows:
        """For each row, its ROUGE scores and BLEU's counts: matched and all n-grams up to 4, and the two lengths."""
        counts = np.zeros((len(generated), 10), np.int64)
        rouges = np.zeros((len(generated), len(ROUGES)))
        for row, (text, reference) in enumerate(zip(generated, references, strict=True)):
            bleu = self._bleu.sentence_score(text, [reference])
            counts[row] = *bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len
            rouges[row] = [score.fmeasure for score in self._rouge.score(reference, text).values()]
        return {"bleu": counts, "rouge": rouges}

    def metrics(self, observed: Rows) -> Metrics:
        if not len(observed["bleu"]):
            return dict.fromkeys(("bleu", *ROUGES))
        sums = observed["bleu"].sum(0).tolist()
        # Without `effective_order`, targets of under four tokens would always score 0.
        bleu = self._bleu.compute_bleu(sums[:4], sums[4:8], *sums[8:], "exp", effective_order=True).score
        return {"bleu": bleu} | dict(zip(ROUGES, (100 * observed["rouge"].mean(0)).tolist(), strict=True))
