"""Detection of the formats in the upstream table."""

import pytest

from rayrec.data.config import DataConfig
from rayrec.data.formats.detect import detect_format
from rayrec.upstream.formats.catalog import UPSTREAM_FORMATS
from tests.writers import WRITERS

ROWS = [{"price": 0.5, "item": "a1", "label": number % 2} for number in range(5)]
NUMBERED = {"libsvm": b"1 7:0.5\n", "libffm": b"1 0:7:0.5\n", "id_slot": b"1:1 901:20\n0:1 902:20\n"}


@pytest.mark.parametrize("name", UPSTREAM_FORMATS)
def test_content_decides_whatever_the_extension(name):
    content = NUMBERED.get(name) or WRITERS[name](ROWS)
    assert detect_format(content, "part-0.tfrecord", {}, DataConfig()) == name


@pytest.mark.parametrize("name", ["ofrecord", "onerec", "mindrecord"])
def test_the_extension_decides_only_for_damaged_binary_files(name):
    path = f"train.{name.upper()}s-01"
    assert detect_format(b"\xff\0" * 20, path, {}, DataConfig()) == name
    assert detect_format(b"label,item\n1,a1\n", path, {}, DataConfig()) == "text"
