"""Texts that are stored as Arrow's views or dictionaries, as Delta Lake's rewrites, Polars and pandas leave them."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.api.inputs import as_inputs
from rayrec.data.columns import cells
from rayrec.data.frames.layout import parts_in
from rayrec.data.ids.spelling import id_text
from rayrec.storage import Location
from tests.helpers import assert_same_arrays, read, table


@pytest.mark.parametrize("view", [pa.string_view(), pa.binary_view()])
def test_views_can_be_filtered_like_other_text(tmp_path, view):
    rows = table(200)
    viewed = rows.cast(pa.schema(field.with_type(view) if field.name[0] == "C" else field for field in rows.schema))
    pq.write_table(rows, tmp_path / "plain.parquet")
    pq.write_table(viewed, tmp_path / "views.parquet")
    plain, views = (read(tmp_path / f"{name}.parquet", {"data.where": "label = 1"}) for name in ("plain", "views"))
    assert 0 < len(plain["label"]) < 200
    assert_same_arrays(plain, views)


def test_categoricals_of_polars_and_pandas_are_stored_as_their_values():
    texts = pl.Series(["b", "a", None], dtype=pl.Categorical)
    nested = pl.DataFrame({"one": texts}).select("one", many=pl.concat_list("one"), member=pl.struct("one"))
    viewed = pa.table(nested)
    assert "string_view" in str(viewed["one"].type)
    assert cells.plain(viewed["one"]).to_pylist() == texts.to_list()
    bands = pd.DataFrame({"band": pd.cut([1, 5, 9], [0, 4, 10])})
    with as_inputs([viewed, bands]) as names:
        stored = [pa.ipc.open_file(parts_in(Location.of(name))[0].path).read_all() for name in names]
    assert stored[0].to_pylist() == nested.to_dicts() and "dictionary" not in str(stored[0].schema)
    assert id_text(stored[1]["band"], "band").to_pylist() == [b"(0, 4]", b"(4, 10]", b"(4, 10]"]
