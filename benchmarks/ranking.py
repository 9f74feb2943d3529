"""The steps of DeepFM and DCN-V2 on `criteo-light`'s tables, against FuxiCTR's."""

from benchmarks.common import medians, report
from benchmarks.peers.fuxictr_models import FuxiModel
from benchmarks.peers.set_ups import PRECISIONS
from benchmarks.step import BATCH, fresh_batches, in_quickest_set_up, ours, timed
from rayrec.config.loading import load_config
from rayrec.runtime.process import computing

MLP = [400, 400, 400]


def main(rounds: int) -> None:
    with computing():
        # FuxiCTR gives each dense value a vector too, so here they are fields as well: 39 vectors on both sides.
        fields = {"features.fields.counts": {"columns": "I1..I13", "ids": "buckets", "bounds": [1, 3, 10, 30, 100]}}
        for name, dim in (("deepfm", 17), ("dcn_v2", 16)):  # one of DeepFM's numbers is the first-order weight
            config = load_config("criteo-light", fields | {"model": {"name": name, "mlp": MLP}, "embeddings.dim": dim})
            peer = FuxiModel(name, config.features.sparse.rows, 16, MLP, cross_layers=2)
            batches = (
                peer.prepare(rows["label"], rows["dense"], rows["ids"][:, :26]) for rows in fresh_batches(config)
            )
            theirs = timed(batches, BATCH, 8, peer.step)
            peer_name = f"FuxiCTR (sparse Adagrad, {in_quickest_set_up(peer, theirs)})"
            speeds = medians({"rayrec": ours(config, 20, PRECISIONS[-1]), peer_name: theirs}, rounds)
            report(f"Step, `{name}`, {PRECISIONS[-1]}", speeds["rayrec"], peer_name, speeds[peer_name], "rows/s")
