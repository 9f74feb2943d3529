"""What a command shows on standard error until it has its result."""

import atexit
import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def working_on(text: str) -> Iterator[None]:
    """Load PyTorch, and then show `text` on a terminal for the length of the block. The block prints no result.

    Its warnings are printed as plain lines, without the place in the code that they come from.
    """
    from rayrec.training import status

    with status.showing():
        status.waiting_for("Loading PyTorch")
        import_torch()
        from rayrec.training.progress import telling_of_compilation

        status.waiting_for(text)
        with warnings.catch_warnings(), telling_of_compilation(status.waiting_for, afterwards=text):
            warnings.showwarning = lambda message, *place: status.say_folded(str(message), indent=0)
            yield


def import_torch() -> None:
    """Import torch with the garbage collector off. Looking among its objects now and at exit takes half a second."""
    gc.disable()
    try:
        import_module("rayrec.inference.load")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)
