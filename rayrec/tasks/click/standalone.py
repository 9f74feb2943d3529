"""Encoding click rows without a trained model, for `rayrec encode`. Nothing here imports torch."""

from rayrec.errors import UserError
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder


def standalone_encoder(features: ClickFeatures, exact_numbers: bool) -> ClickEncoder:
    """The encoder of training, if all its ids follow from the config alone."""
    encoder = ClickEncoder(features, exact_dense=exact_numbers)
    for field in encoder.fields.all:
        if field.id_mapper.must_learn:
            raise UserError(
                f"encode cannot number {field.name}: vocabularies and quantiles depend on the training data."
            )
    return encoder
