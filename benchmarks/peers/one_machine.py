"""python -m benchmarks.peers.one_machine FOLDER OUT ROWS...: Polars reads ahead, and TorchRec trains."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.peers.polars_reader import read_shuffled
from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

BATCH = 2048


def main(folder: Path, out: Path, table_rows: list[int]) -> None:
    torch.set_flush_denormal(True)
    files = sorted(folder.iterdir())
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read_shuffled, files[0], table_rows)
        peer = TorchRecDLRM(table_rows, 16, [64, 16], [128, 64], sgd=False, compiled=True)
        for following in [*files[1:], None]:
            arrays = coming.result()
            coming = pool.submit(read_shuffled, following, table_rows) if following else coming
            # A file's last few rows are left out, since a batch of another size would be compiled anew.
            for start in range(0, len(arrays[0]) - BATCH + 1, BATCH):
                peer.step(*peer.prepare(*(array[start : start + BATCH] for array in arrays)))
    torch.save(peer.model.state_dict(), out)
    print(peer.set_up)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), list(map(int, sys.argv[3:])))
