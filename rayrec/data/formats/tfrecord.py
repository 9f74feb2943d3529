"""TFRecord files of `tf.train.Example` messages."""

import re

import numpy as np

from rayrec.data.formats.examples import ExampleReader, scan_feature_maps
from rayrec.data.formats.frames import Framing, Records
from rayrec.data.formats.spans import BYTES, FLOAT32, VARINTS, Spans

_CRC_MASK = np.uint32(0xA282EAD8)
_FEATURE_ENCODINGS = (BYTES, FLOAT32, VARINTS)  # bytes, float and int64 lists


class TFRecordReader(ExampleReader):
    """Reads records that are an 8-byte length and an Example, each followed by its checksum."""

    framing = Framing(header=12, trailer=4)
    opening = re.compile(rb".{4}\0{4}.{4}\x0a", re.DOTALL)

    def spans(self, records: Records) -> Spans:
        from google_crc32c import value as crc32c

        payload_sums = _unmasked(records.words(records.stops, "<u4"))
        header_sums = _unmasked(records.words(records.starts - 4, "<u4"))
        records.verify_checksums(crc32c, 8, payload_sums, header_sums)
        return scan_feature_maps(records, _FEATURE_ENCODINGS, "a tf.train.Example", wrapped=True)


def has_tfrecord_checksum(head: bytes) -> bool:
    """Whether a file starts with a length and the checksum of that length, which no other format does by chance."""
    if len(head) < 12 or head[4:8] != bytes(4):
        return False
    from google_crc32c import value as crc32c

    return bool(_unmasked(np.frombuffer(head, "<u4", 1, 8))[0] == crc32c(head[:8]))


def _unmasked(stored: np.ndarray) -> np.ndarray:
    """The plain CRC-32C values, which TFRecord stores rotated and with a constant added."""
    rotated = stored - _CRC_MASK
    return rotated << np.uint32(15) | rotated >> np.uint32(17)
