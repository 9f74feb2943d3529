"""python -m benchmarks.peers.one_machine FOLDER OUT ROWS...: Polars reads ahead, and TorchRec trains."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import polars_reader
from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

BATCH = 2048


def main(folder: Path, out: Path, table_rows: list[int]) -> None:
    def read_shuffled(file: Path) -> list[np.ndarray]:
        arrays = polars_reader.read(file, table_rows)
        order = np.random.default_rng(0).permutation(len(arrays[0]))
        return [array.take(order, axis=0) for array in arrays]

    torch.set_flush_denormal(True)
    files = sorted(folder.iterdir())
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read_shuffled, files[0])
        peer = TorchRecDLRM(table_rows, 16, [64, 16], [128, 64], sgd=False)
        for following in [*files[1:], None]:
            arrays = coming.result()
            coming = pool.submit(read_shuffled, following) if following else coming
            for start in range(0, len(arrays[0]), BATCH):
                peer.step(*peer.prepare(*(array[start : start + BATCH] for array in arrays)))
    torch.save(peer.model.state_dict(), out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), list(map(int, sys.argv[3:])))
