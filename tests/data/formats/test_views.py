"""Parquet files whose texts are stored as Arrow's views, as Delta Lake's rewrites and Polars leave them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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
