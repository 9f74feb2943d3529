"""For `rayrec init`: finding the columns of users and items by their names, and sampling a log."""

import re
from collections.abc import Sequence

from rayrec.data.config import DataConfig
from rayrec.data.rows import Encoder
from rayrec.errors import UserError
from rayrec.inspection.inputs import InputSample, SampledSource, read_sample
from rayrec.inspection.report import Report
from rayrec.inspection.wording import one_line, words_of

USER_NAMES = ("user|uid|visitor|customer|member|reviewer",)
ITEM_NAMES = (
    "item|iid",
    "product|sku|asin|aid|article|movie|video|track|song|book|isbn|news|content|listing|game|poi|venue|page|url",
    r"\w+ (item|product)",
)


def named_like(names: list[str], patterns: tuple[str, ...]) -> str | None:
    """The first column that is named as an id of such a thing, as `product_id` and `user_session` are."""
    for pattern in patterns:
        for name in names:
            if re.fullmatch(rf"({pattern})( ?(id|key|idx|uuid))?", " ".join(words_of(name))):
                return name
    return None


def sample_for_draft(inputs: Sequence[str], encoder: Encoder, data: DataConfig, warnings: list[str]) -> InputSample:
    """A sample of `inputs`. Raises UserError if they cannot be read, and adds to `warnings` if a few rows cannot."""
    source = SampledSource(inputs, encoder, data, seed=None)
    report = Report(errors=source.errors)
    sample = read_sample(source, source.chosen, source.all_files, report)
    if report.errors:
        raise UserError("\n".join(report.error_lines()))
    _warn_of_bad_rows(sample, warnings)
    return sample


def _warn_of_bad_rows(sample: InputSample, warnings: list[str]) -> None:
    """Add a warning if some sampled rows cannot be read, and raise UserError if many cannot."""
    if not (bad_rows := sample.bad_rows):
        return
    first = bad_rows[0]
    reason = f"in column {first.column}, {first.reason}" if first.column else first.reason
    message = one_line(f"{first.file}: {reason}. Sampled rows that cannot be read: {len(bad_rows):,}.")
    if len(bad_rows) > sample.extent.rows / 20:
        raise UserError(message)
    warnings.append(f"{message} `rayrec check` names them, and data.max_bad_rows skips them.")
