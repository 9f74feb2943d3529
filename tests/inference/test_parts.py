"""`predict` into a folder of parts."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.inference.parts import PartsOutput
from rayrec.storage import Location
from tests.commands import cli
from tests.helpers import lines, scores, table, write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_parts_sort_in_input_order_and_replace_an_earlier_output(small_model, tmp_path):
    out = tmp_path / "scores"
    shown = cli("predict", small_model, write(tmp_path / "a.tsv", lines(3000)), "-o", f"{out}/")
    assert shown == f"3,000 rows in {out}\n"
    marker, *parts = sorted(out.iterdir())
    assert (marker.name, len(parts) > 2) == ("_SUCCESS", True)
    in_order = pa.concat_tables(map(pq.read_table, parts))["score"]
    np.testing.assert_allclose(in_order, scores(small_model, table(3000)), atol=1e-6)

    own = write(out / ".notes", ["mine"])
    result = rayrec.predict(small_model, write(tmp_path / "b.tsv", lines(5, seed=2)), out)
    assert (result, own.read_text()) == ({"rows": 5, "output": str(out)}, "mine\n")
    own.unlink()
    for read in (pq.read_table, pl.read_parquet):
        np.testing.assert_allclose(read(out)["score"], scores(small_model, table(5, seed=2)), atol=1e-6)


def test_a_failure_leaves_the_earlier_output_or_nothing(small_model, logs, tmp_path):
    out = tmp_path / "scores"
    bad = write(tmp_path / "bad.tsv", [*lines(3000), "0\tx\t1\t1\ta\tb\tc\td\te"])
    assert "line 3001, column I1" in cli("predict", small_model, bad, "-o", out, code=2)
    assert not out.exists()
    cli("predict", small_model, logs / "valid.tsv", "-o", out)
    before = contents(out)
    cli("predict", small_model, bad, "-o", out, code=2)
    assert contents(out) == before


@pytest.mark.parametrize("has_earlier", [False, True])
def test_at_every_step_a_reader_gets_a_whole_output_or_an_error(tmp_path, monkeypatch, has_earlier):
    out = tmp_path / "scores"

    def fill(values):
        output = PartsOutput(str(out), [])
        with output.drafting() as drafts:
            output.commit([drafts.write([pa.table({"score": [value]})]) for value in values])

    if has_earlier:
        fill([1, 2, 3])
    seen = []

    def looking_after(change):
        def changed(*arguments):
            result = change(*arguments)
            try:
                seen.append(pq.read_table(out).to_pydict().get("score"))
            except (pa.ArrowInvalid, OSError):
                assert not (out / "_SUCCESS").exists() or has_earlier
            return result

        return changed

    monkeypatch.setattr("rayrec.inference.parts._THREADS", 1)
    for name in ("write", "create", "move", "delete"):
        monkeypatch.setattr(Location, name, looking_after(getattr(Location, name)))
    fill([4, 5])
    assert set(map(tuple, seen)) == ({(1, 2, 3), (4, 5)} if has_earlier else {(4, 5)})


def test_of_two_commands_at_once_the_first_to_finish_stays_whole(tmp_path):
    first, second = (PartsOutput(str(tmp_path / "scores"), []) for _ in range(2))
    with first.drafting() as slow:
        late = slow.write([pa.table({"score": [1]})])
        with second.drafting() as quick:
            second.commit([quick.write([pa.table({"score": [2]})])])
        with pytest.raises(rayrec.UserError, match="at the same time"):
            first.commit([late])
    assert pq.read_table(tmp_path / "scores").to_pydict() == {"score": [2]}


def test_no_input_or_foreign_file_is_touched(small_model, logs, tmp_path):
    data = write(tmp_path / "new" / "rows.tsv", lines(5)).parent
    write(tmp_path / "spark" / "part-00000-0a1b2c3d-c000.snappy.parquet", ["theirs"])
    (tmp_path / "link").symlink_to(data)
    cli("predict", small_model, data, "-o", tmp_path / "earlier", "--keep", "*")
    before = contents(tmp_path)
    for source, out, message in [
        (data, data, "holds the input"),
        (data, tmp_path / "link", "holds the input"),
        (data, data / "scores", "would from then on be read"),
        (data, logs / "train" / "scores", "would from then on be read"),
        (data, tmp_path / "spark", "did not write"),
        (data, f"{data}/rows.tsv/", "is a file"),
        (data, f"{tmp_path}/scores.csv/", "are Parquet"),
        (data, small_model, "did not write"),
        (data, f"{small_model}/checkpoints/scores", "belongs to the run"),
        (tmp_path / "earlier", tmp_path / "earlier", "holds the input"),
    ]:
        assert message in cli("predict", small_model, source, "-o", out, code=2)
    assert contents(tmp_path) == before


def test_parts_on_s3(small_model, logs, s3):
    out = s3 / "parts-of-scores"
    for data, count in ((logs / "train", 3000), (logs / "valid.tsv", 700)):
        assert rayrec.predict(small_model, data, f"{out}/")["rows"] == count
    marker, *parts = out.children(recursive=True)
    found = pa.concat_tables(pq.read_table(pa.py_buffer(part.read())) for part in parts)
    assert marker.name == "_SUCCESS"
    np.testing.assert_allclose(found["score"], scores(small_model), atol=1e-6)
