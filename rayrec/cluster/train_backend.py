"""The Ray Train backend of a run. Ray Train's controller loads this module, so it must not import torch."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


class _NoSetup(Backend):
    share_cuda_visible_devices = True


@dataclass
class SelfJoiningBackend(BackendConfig):
    """A backend that sets nothing up, because the workers form their process group themselves.

    The rendezvous of Ray's TorchConfig would listen on every network interface, and make the controller import torch.
    """

    backend: str = "gloo"

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoSetup
