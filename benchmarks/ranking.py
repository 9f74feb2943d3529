"""The steps of DeepFM and DCN-V2 on `criteo-light`'s tables, against FuxiCTR's."""

from benchmarks.common import medians, report
from benchmarks.peers.fuxictr_models import FuxiModel
from benchmarks.step import ours, timed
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

            def prepare(rows: dict, peer: FuxiModel = peer) -> tuple:
                return peer.prepare(rows["label"], rows["dense"], rows["ids"][:, :26])

            speeds = medians(
                {"rayrec": ours(config, 20), "FuxiCTR": timed(config, 3, peer.train_step, prepare)}, rounds
            )
            report(f"Step, `{name}`", speeds["rayrec"], "FuxiCTR", speeds["FuxiCTR"], "rows/s")
