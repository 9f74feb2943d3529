"""Parsing and hashing raw text on one thread, against Polars with polars-hash."""

from benchmarks.common import criteo_files, medians, report, seconds
from rayrec.cluster.environment import environment_variables
from rayrec.config.loading import load_config
from rayrec.data.blocks import encode_chunk
from rayrec.data.source import Source
from rayrec.kernels.allocator import keep_freed_memory

ROWS = 1_000_000


def main(rounds: int) -> None:
    with environment_variables({"POLARS_MAX_THREADS": "1"}):  # not for the peers that later benchmarks start
        from benchmarks.peers import polars_reader

        assert polars_reader.pl.thread_pool_size() == 1, "Polars has started its threads, so run `parse` first."

    keep_freed_memory()
    folder, config = criteo_files(ROWS), load_config("criteo-light")
    encoder = config.build_task().inputs.encoder()

    def ours() -> None:
        for reader in Source([str(folder)], encoder, config.data).readers:
            for split in range(len(reader.split_sizes())):
                for chunk in reader.chunks(split):
                    encode_chunk(chunk, reader.name, encoder)

    def theirs() -> None:
        for file in sorted(folder.iterdir()):
            polars_reader.read(file, config.features.sparse.rows)

    ours(), theirs()  # so that the files and the code are in memory
    speeds = medians({"rayrec": lambda: ROWS / seconds(ours), "polars": lambda: ROWS / seconds(theirs)}, rounds)
    report("Parse and hash, one thread", speeds["rayrec"], "Polars with polars-hash", speeds["polars"], "rows/s")
