"""Each click model with its CPU kernels, against the same model in plain torch."""

import pytest
import torch

from rayrec.models.click import ClickShape, History, side_by_side
from rayrec.models.click.mmoe import MMoEConfig
from rayrec.ops.backend import fused_kernels
from rayrec.tasks.click.task import ClickTask

ROWS = 200
SHAPE = ClickShape(num_dense=13, num_fields=9, dim=16, histories=(History(field=8, candidate=0),))


def random_inputs():
    return torch.randn(ROWS, SHAPE.num_dense), (torch.randn(ROWS, SHAPE.num_fields, SHAPE.dim) / 4).requires_grad_()


@pytest.mark.parametrize(("in_bf16", "tolerance"), [(False, 1e-4), (True, 0.15)])
@pytest.mark.parametrize("name", list(ClickTask.model_types))
def test_the_kernels_give_torchs_logits_and_gradients(name, in_bf16, tolerance):
    torch.manual_seed(0)
    config = ClickTask.model_types[name]()
    model, (dense, embedded) = config.build(SHAPE), random_inputs()
    mask = torch.arange(7) < torch.randint(8, (ROWS, 1))
    histories = [[(torch.randn(ROWS, 7, SHAPE.dim) * mask[:, :, None], mask)]] if config.reads_histories else []

    def logits_and_gradients(fused):
        with fused_kernels(fused), torch.autocast("cpu", enabled=fused and in_bf16):
            logits = model(dense, embedded, *histories).float()
        of_vectors, *of_weights = torch.autograd.grad(logits.sigmoid().sum(), [embedded, *model.parameters()])
        return logits, of_vectors, torch.cat([gradient.flatten() for gradient in of_weights])

    for found, expected in zip(logits_and_gradients(True), logits_and_gradients(False), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("expert_mlp", [[], [24], [24, 8]])
def test_mmoe_mixes_its_experts_as_if_each_ran_alone(expert_mlp):
    torch.manual_seed(0)
    model = MMoEConfig(experts=3, expert_mlp=expert_mlp).build(SHAPE._replace(num_labels=2))
    dense, embedded = random_inputs()
    inputs = side_by_side(dense, embedded)
    gates = model.gates(inputs).view(ROWS, 2, 3).softmax(2)
    mixtures = gates @ torch.stack([expert(inputs) for expert in model.experts], dim=1)
    expected = torch.stack([tower(mixtures[:, label]) for label, tower in enumerate(model.towers)], dim=1)
    torch.testing.assert_close(model(dense, embedded), expected)
