"""What rayrec expects of each private name of torch, and what happens when a release of torch changes one."""

import re

import pytest
import torch

from rayrec.ops import backend, torch_compat
from rayrec.ops.linear_relu import linear_relu
from tests.helpers import ROOT

has_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch is built without oneDNN")


@pytest.fixture(autouse=True)
def fresh_checks():
    torch.manual_seed(0)
    checks = (torch_compat.onednn_works, torch_compat.foreach_works)
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


def some_tensors():
    return [torch.randn(3, 4), torch.randn(5), torch.randn(())]


def assert_list_operations_are_right():
    targets, first, second = some_tensors(), some_tensors(), some_tensors()
    factors = torch.randn(3).unbind()
    torch_compat.copy_each(targets, first)
    torch.testing.assert_close(targets, first)
    torch_compat.add_to_each(targets, second)
    sums = [a + b for a, b in zip(first, second, strict=True)]
    torch.testing.assert_close(targets, sums)
    torch_compat.multiply_each(targets, factors)
    torch.testing.assert_close(targets, [a * b for a, b in zip(sums, factors, strict=True)])
    torch.testing.assert_close(list(torch_compat.norm_of_each(first)), [a.square().sum().sqrt() for a in first])


def test_foreach_copy_add_mul_and_norm():
    assert torch_compat.foreach_works()
    assert_list_operations_are_right()


@pytest.mark.parametrize("name", ["_foreach_copy_", "_foreach_add_", "_foreach_mul_", "_foreach_norm"])
@pytest.mark.parametrize("change", ["removed", "does nothing"])
def test_public_operations_stand_in_for_a_changed_foreach(name, change, monkeypatch):
    if change == "removed":
        monkeypatch.delattr(torch, name)
    else:
        monkeypatch.setattr(torch, name, lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match="cannot use the _foreach_ operations"):
        assert_list_operations_are_right()


@has_onednn
def test_linear_pointwise_takes_a_bias_a_relu_and_transposed_views():
    x, weight, bias = torch.randn(9, 20), torch.randn(7, 20), torch.randn(7)
    torch.testing.assert_close(torch_compat.onednn_linear(x, weight, bias, "relu"), (x @ weight.T + bias).relu())
    views = x.T.contiguous().T, weight.T.contiguous().T
    product = torch_compat.onednn_linear(*views)
    torch.testing.assert_close(product, x @ weight.T)
    assert product.is_contiguous()  # the kernels address it by flat offsets


@has_onednn
def test_mkldnn_linear_backward_weights():
    y_gradient, x = torch.randn(9, 7), torch.randn(9, 20)
    torch.testing.assert_close(torch_compat.onednn_weight_gradient(y_gradient, x), y_gradient.T @ x)


@has_onednn
def test_the_checks_pass_under_autocast_and_draw_no_random_numbers():
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert torch_compat.onednn_works() and torch_compat.foreach_works()
    assert torch.get_rng_state().equal(state)


@has_onednn
@pytest.mark.parametrize(
    ("namespace", "name"), [("mkldnn", "_linear_pointwise"), ("aten", "mkldnn_linear_backward_weights")]
)
def test_public_products_stand_in_for_a_changed_onednn(namespace, name, monkeypatch):
    monkeypatch.setattr(backend, "_HAS_AVX512", True)
    monkeypatch.setattr(getattr(torch.ops, namespace), name, None)
    layer, x = torch.nn.Linear(64, 64), torch.randn(256, 64)
    with pytest.warns(RuntimeWarning, match="cannot use the oneDNN products"):
        assert linear_relu(x, [layer.weight], [layer.bias]).equal(layer(x).relu())


def test_no_other_file_names_them():
    private = re.compile(r"(?<!`)\btorch(\.\w+)*\.(_[a-zA-Z]|ops\b)")
    naming = [file.name for file in (ROOT / "rayrec").rglob("*.py") if private.search(file.read_text())]
    assert naming == ["torch_compat.py"]
