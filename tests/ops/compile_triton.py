"""Compile the Triton kernels for an A100 and an H100, without either, and print their use of registers as JSON.

`python -m tests.ops.compile_triton 16 4096` compiles every form at these widths. Without widths, it compiles each form
at one width, and among those are the narrowest and the widest that a config allows.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rayrec.ops import triton_kernels, triton_launch
from rayrec.ops.segments import Segments

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
POINTERS = {torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def launches(width):
    """The arguments of `launch` for each form of each kernel, as the product's own code makes them."""
    values, index, numbers = torch.zeros(4, width), torch.arange(4), torch.zeros(5)
    segments = Segments.of(np.arange(4), 4)
    recorded = []
    triton_launch.launch = lambda *arguments: recorded.append(arguments)
    triton_launch.gather(values, index, index)
    triton_launch.gather(values, index, factors=numbers)
    triton_launch.sum_spans(values, index, index, numbers)
    triton_launch.sum_segments(values, segments, 4)
    for squares, means, by_id in [
        (None, None, None),
        (values, None, segments),
        (torch.zeros(4, 1), None, segments),
        (values, values, segments),
    ]:
        triton_launch.update_rows(values, squares, means, index, values, by_id, numbers, numbers[0])
    triton_launch.gather(values, index)
    triton_launch.sum_spans(values, index, None, numbers)
    return recorded


def build(name, num_warps, arguments, sm):
    kernel = getattr(triton_kernels, name)
    signature, constants, alignments = {}, {}, {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTERS[value.dtype]
            if not parameter.do_not_specialize:
                alignments[parameter.num,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "i32"
    source = ASTSource(kernel, signature, constants, alignments)
    compiled = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_warps": num_warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    sizes = {word.lower(): int(size) for word, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    has_atomics = bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"]))
    return {"kernel": name, "sm": sm, "width": arguments["WIDTH"], "has_atomics": has_atomics} | sizes


def main(widths):
    if widths:
        chosen = [launch for width in widths for launch in launches(width)]
    else:
        chosen = [launches(width)[form] for form, width in enumerate([1, 20, 16, 128, 1, 20, 4096, 16, 16, 16])]
    builds = [build(name, num_warps, arguments, sm) for name, _, num_warps, arguments in chosen for sm in (80, 90)]
    print(json.dumps(builds))


if __name__ == "__main__":
    main([int(width) for width in sys.argv[1:]])
