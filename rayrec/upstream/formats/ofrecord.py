"""OFRecord, OneFlow's format: like TFRecord, but without checksums and with more types of number."""

import re

from rayrec.data.formats.examples import ExampleReader, scan_feature_maps
from rayrec.data.formats.frames import Framing, Records
from rayrec.data.formats.spans import BYTES, FLOAT32, FLOAT64, VARINTS, Spans

_FEATURE_ENCODINGS = (BYTES, FLOAT32, FLOAT64, VARINTS, VARINTS)  # bytes, float, double, int32 and int64 lists


class OFRecordReader(ExampleReader):
    """Reads records that are an 8-byte length and a protobuf map of features."""

    framing = Framing()
    opening = re.compile(rb".{4}\0{4}\x0a", re.DOTALL)

    def spans(self, records: Records) -> Spans:
        records.refuse(records.starts == records.stops, "it is empty")
        return scan_feature_maps(records, _FEATURE_ENCODINGS, "an OFRecord", wrapped=False)
