"""A scoring script: python -m benchmarks.peers.torchrec_scoring WEIGHTS FOLDER OUT.parquet

Polars parses and hashes the next file on all cores while TorchRec's DLRM scores this one. The weights are mapped,
and the products go to oneDNN, in bf16 if the CPU has it. rayrec scores in fp32.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from benchmarks.peers.polars_reader import SPARSE, read
from benchmarks.peers.set_ups import EAGER_SET_UPS, use_onednn
from rayrec.kernels.allocator import keep_freed_memory

BATCH = 4096  # the quickest of 512 to 16,384; fbgemm's fused tables are no quicker


def build(table_rows: list[int], dim: int, bottom: list[int], top: list[int], device: str) -> DLRM:
    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=rows, feature_names=[name])
        for name, rows in zip(SPARSE, table_rows, strict=True)
    ]
    return DLRM(EmbeddingBagCollection(tables, device=torch.device(device)), 13, bottom, [*top, 1], torch.device("cpu"))


def save(file: Path, *shape: object) -> None:
    torch.save({"shape": shape, "weights": build(*shape, "cpu").state_dict()}, file)


class Scorer:
    def __init__(self, file: Path | str) -> None:
        stored = torch.load(file, mmap=True)
        self.table_rows, self.model = stored["shape"][0], build(*stored["shape"], "meta").eval()
        self.model.load_state_dict(stored["weights"], assign=True)
        use_onednn(self.model)

    @torch.no_grad()
    def scores(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        values = torch.from_numpy(np.ascontiguousarray(ids.T)).flatten()
        sparse = KeyedJaggedTensor.from_offsets_sync(SPARSE, values, torch.arange(len(values) + 1, dtype=torch.int32))
        with EAGER_SET_UPS[-1].autocast():
            logits = self.model(torch.from_numpy(np.ascontiguousarray(dense)), sparse)
        return logits.float().squeeze(1).sigmoid().numpy()


def main(weights: str, folder: str, out: str) -> None:
    keep_freed_memory()
    torch.set_flush_denormal(True)
    scorer, files, scores = Scorer(weights), sorted(Path(folder).iterdir()), []
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read, files[0], scorer.table_rows)
        for following in [*files[1:], None]:
            _, dense, ids = coming.result()
            coming = following and pool.submit(read, following, scorer.table_rows)
            scores += [scorer.scores(dense[at : at + BATCH], ids[at : at + BATCH]) for at in range(0, len(ids), BATCH)]
    pl.DataFrame({"score": np.concatenate(scores)}).write_parquet(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
