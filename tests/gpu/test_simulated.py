"""The simulated GPU notices the mistakes that the other tests rely on it to notice."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.gpu import simulated


def _misuse():
    layer = torch.nn.Linear(3, 2).to("cuda")
    with torch.autocast("cuda", torch.bfloat16):
        output = layer(torch.ones(4, 3, device="cuda"))
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert layer.weight.grad.is_cuda and layer.weight.grad.tolist() == [[4.0] * 3] * 2
    with pytest.raises(RuntimeError, match="same device"):
        layer(torch.ones(4, 3))
    with pytest.raises(TypeError, match="numpy"):
        output.detach().numpy()


def test_it_follows_autocast_and_refuses_mixed_devices(simulated_gpu):
    simulated_gpu.call(_misuse)


def _count_waits_and_copies():
    x = torch.arange(4.0, device="cuda")
    pinned = torch.empty(8, pin_memory=True)
    for action, expected in [
        (lambda: x * 2, (0, 0)),
        (lambda: x.sum().item(), (1, 0)),
        (lambda: x[x > 1], (1, 0)),
        (lambda: torch.tensor([1, 2], device="cuda"), (1, 0)),
        (lambda: torch.ones(4).to("cuda", non_blocking=True), (1, 0)),
        (lambda: torch.ones(4).pin_memory().to("cuda", non_blocking=True), (0, 1)),
        (lambda: x.copy_(torch.from_numpy(pinned.numpy()[4:]), non_blocking=True), (0, 1)),
        (torch.cuda.synchronize, (1, 0)),
    ]:
        simulated.reset()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(action).result()
        assert (simulated.waits.total(), simulated.copies.total()) == expected


def test_it_counts_waits_and_copies_in_any_thread(simulated_gpu):
    simulated_gpu.call(_count_waits_and_copies)


def _sum_asynchronously(group):
    x = torch.full((2,), group.rank + 1.0, device=group.device)
    work = dist.all_reduce(x, async_op=True)
    was_unreadable = bool(x.isnan().all())
    work.wait()
    return was_unreadable, x.tolist(), dict(simulated.collectives)


def test_an_asynchronous_collective_gives_its_result_only_after_the_wait(simulated_gpu):
    assert simulated_gpu.run(2, _sum_asynchronously) == [(True, [3.0, 3.0], {"nccl all_reduce": 1})] * 2
