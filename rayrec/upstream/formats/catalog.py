"""The table of upstream formats. Reading and detection reach these formats only through it."""

from rayrec.data.formats.file_format import FileFormat
from rayrec.upstream.formats import libsvm, mindrecord, ofrecord, onerec, paddle_proto, slots

# If several formats match a file, the first is taken.
UPSTREAM_FORMATS = {
    "ofrecord": FileFormat(ofrecord.OFRecordReader, ofrecord.OFRecordReader.opening, has_extension=True),
    "onerec": FileFormat(onerec.OneRecReader, onerec.OPENING, has_extension=True),
    "mindrecord": FileFormat(mindrecord.MindRecordReader, mindrecord.OPENING, has_extension=True),
    "slot": FileFormat(slots.SlotReader, matches_lines=slots.is_slot_text),
    "id_slot": FileFormat(slots.IdSlotReader),
    "libsvm": FileFormat(libsvm.LibsvmReader),
    "libffm": FileFormat(libsvm.LibsvmReader),
    "multislot": FileFormat(slots.MultiSlotReader, matches_lines=slots.is_multislot_text, names_columns=False),
    "paddle_proto": FileFormat(paddle_proto.PaddleProtoReader, paddle_proto.OPENING, names_columns=False),
}
