"""The command that writes rows as a click model sees them."""

from contextlib import nullcontext
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from rayrec.api.runners import runner
from rayrec.cli.options import Address, ConfigName, Local, Sets
from rayrec.cli.waiting import working_on


class OutputFormat(StrEnum):
    """The formats that `encode` writes."""

    parquet = "parquet"
    multislot = "multislot"


def encode(
    config: ConfigName,
    data: Annotated[
        list[str], Argument(metavar="DATA...", help="Files, folders, globs, URIs, or - for standard input.")
    ],
    out: Annotated[str, Option("-o", "--output", metavar="OUT", help="The file to write, or - for standard output.")],
    kind: Annotated[
        OutputFormat, Option("--format", metavar="NAME", help="parquet, or multislot for PaddleRec's text.")
    ] = OutputFormat.parquet,
    sets: Sets = None,
    local: Local = False,
    address: Address = None,
) -> None:
    """Write rows as a click model sees them.

    Each row becomes its label, its scaled numbers and its ids.

    Examples:
      rayrec encode clicks.yaml clicks.csv -o rows.parquet
    """
    # Rows that go to standard output may be on the terminal, where a status would be drawn over them.
    with nullcontext() if out == "-" else working_on("Encoding"):
        from rayrec.inference.encode import STANDARD, encode_files

        run = runner(local or STANDARD in data, address)
        num_rows, where = encode_files(config, sets or [], data, out, kind == OutputFormat.multislot, run)
    if where != STANDARD:
        print(f"{num_rows:,} rows in {where}")
