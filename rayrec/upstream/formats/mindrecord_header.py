"""The JSON at the start of a MindRecord file: its schema, and where its pages are."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from rayrec.errors import UserError

_Count = Annotated[int, Field(ge=0, lt=2**40)]
_NullIsEmpty = BeforeValidator(lambda value: value or [])
_MAX_BYTES = 2**28  # of a header or a page, as MindSpore has it


class ByteRange(NamedTuple):
    """A part of a file, after decompression."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class RowGroup(NamedTuple):
    """Rows that are stored together: their scalars in part of a raw page, and their arrays in a blob page."""

    num_rows: int
    raw: ByteRange
    blob: ByteRange


class _GroupPlace(BaseModel):
    id: _Count
    offset: _Count


class _Page(BaseModel):
    page_id: _Count
    page_type: Literal["RAW_DATA", "BLOB_DATA"]
    page_type_id: _Count
    page_size: _Count  # the bytes in use
    start_row_id: _Count
    end_row_id: _Count
    row_group_ids: Annotated[list[_GroupPlace], _NullIsEmpty]


class _Field(BaseModel):
    type: Literal["int32", "int64", "float32", "float64", "string", "bytes", "number", "array"]


class _Schema(BaseModel):
    blob_fields: Annotated[list[str], _NullIsEmpty]
    fields: dict[str, _Field] = Field(alias="schema")


class Header(BaseModel):
    """The parts of a MindRecord header that reading needs, checked for consistency."""

    version: Literal["2.0", "3.0"]
    header_size: _Count
    page_size: Annotated[int, Field(gt=0, le=_MAX_BYTES)]
    schemas: list[_Schema] = Field(alias="schema", min_length=1, max_length=1)
    page: Annotated[list[_Page], _NullIsEmpty]

    @classmethod
    def read(cls, read: Callable[[ByteRange], bytes], source: str) -> "Header":
        """Parse the header of the file `source`, whose bytes `read` fetches."""
        size = int.from_bytes(read(ByteRange(0, 8)), "little")
        try:
            return cls.model_validate_json(read(ByteRange(8, size)) if size <= _MAX_BYTES else b"")
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            raise UserError(f"{source} is not MindRecord, or its header at byte 0 is damaged: {reason}.") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        blobs = sorted(page.page_type_id for page in self.page if page.page_type == "BLOB_DATA")
        raws = sorted(group.id for page in self.page if page.page_type == "RAW_DATA" for group in page.row_group_ids)
        if (
            not blobs == raws == list(range(len(blobs)))
            or len({page.page_id for page in self.page}) < len(self.page)
            or any(page.page_size > self.page_size for page in self.page)
            or any(min(group.num_rows, group.raw.size) < 0 for group in self.groups())
            or not set(self.blob_fields) <= set(self.types)
        ):
            raise ValueError("its pages and fields do not agree")
        return self

    @property
    def blob_fields(self) -> list[str]:
        return self.schemas[0].blob_fields

    @property
    def types(self) -> dict[str, str]:
        return {name: field.type for name, field in self.schemas[0].fields.items()}

    def groups(self) -> list[RowGroup]:
        """The row groups, in the order of their rows."""
        raws = {}
        blobs = {}
        for page in self.page:
            start = self.header_size + page.page_id * self.page_size
            if page.page_type == "BLOB_DATA":
                blobs[page.page_type_id] = page.end_row_id - page.start_row_id, ByteRange(start, page.page_size)
            else:
                offsets = pairwise([*(group.offset for group in page.row_group_ids), page.page_size])
                for group, (first, last) in zip(page.row_group_ids, offsets, strict=True):
                    raws[group.id] = ByteRange(start + first, last - first)
        return [RowGroup(num_rows, raws[number], blob) for number, (num_rows, blob) in sorted(blobs.items())]
