"""Each way to run a spiking convolution in training, on one thread: milliseconds of CPU time, and the error."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from deepspike.kernels.convolution import Library, cpu_gains_from_bfloat16, fastest_method
from deepspike.kernels.cpu.address_events import Window
from deepspike.kernels.cpu.event_convolution import ByEvents
from deepspike.kernels.memory import keep_freed_memory

# Images, input and output channels, the map's side and the kernel's.
LAYERS = [(16, 128, 128, 28, 3), (16, 512, 512, 7, 3), (4, 32, 32, 128, 3), (32, 384, 1536, 8, 1)]
DENSITIES = 0.05, 0.1, 0.2, 0.35


def cell(run: Callable[[], Tensor], truth: Tensor) -> str:
    error, times = (run() - truth).norm() / truth.norm(), []
    for _ in range(5):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return f"{min(times) * 1e3:.1f} ({error:.0e})"


def passes(method: Library, x: Tensor, weight: Tensor, grad: Tensor) -> list[Callable[[], Tensor]]:
    backward = partial(method.backward, x, weight, grad)
    return [partial(method.forward, x, weight), lambda: backward(True, False)[0], lambda: backward(False, True)[1]]


def in_bytes(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's uint8 × int8. The weights change at every step, so rounding and packing them is timed too."""
    scales = weight.abs().amax((1, 2, 3)) / 127
    whole, geometry = (
        (weight / scales[:, None, None, None]).round().char(),
        ([1, 1], [weight.shape[2] // 2] * 2, [1, 1], 1),
    )
    packed = torch.ops.onednn.qconv_prepack(whole, scales, 1.0, 0, *geometry, list(x.shape))
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    return torch.ops.onednn.qconv_pointwise(
        x, 1.0, 0, packed, scales, zeros, None, *geometry, 1.0, 0, torch.bfloat16, "none", [], ""
    )


def compare(images: int, before: int, after: int, size: int, side: int) -> None:
    library = Library((1, 1), (side // 2,) * 2, (1, 1), 1)
    noise, grad = torch.rand(images, size, size, before).movedim(-1, 1), torch.randn(images, size, size, after)
    x, grad = (noise < 0.2).float(), grad.movedim(-1, 1).bfloat16().float()
    weight = torch.randn(after, side, side, before).movedim(-1, 1)
    truths = [run() for run in passes(library, x, weight, grad)]
    print(
        f"\n| {side}×{side}, {before} to {after} channels, {images} × {size}² | forward | input's gradient | weight's |"
    )
    print("| --- | --: | --: | --: |")
    for name, dtype in [("float32", torch.float32), ("bf16", torch.bfloat16)][: 1 + cpu_gains_from_bfloat16()]:
        ours = fastest_method(x, weight, library, dtype, True)
        for who, method, factors in (
            ("PyTorch", library, weight.to(dtype)),
            ("deepspike", ours, weight.to(dtype) if ours is library else weight),
        ):
            cells = map(cell, passes(method, x.to(dtype), factors, grad.to(dtype)), truths)
            print(f"| {who}, {name} | {' | '.join(cells)} |")
    print(f"| int8 weights | {cell(partial(in_bytes, x.byte(), weight), truths[0])} | | |")
    events = ByEvents(Window.of(x.shape[2:], weight.shape[2:], *library[:3]), 1, library)
    for density in DENSITIES:
        runs = (passes(method, (noise < density).float(), weight, grad) for method in (events, library))
        forward, _, by_weight = (cell(ours, theirs()) for ours, theirs in zip(*runs, strict=True))
        print(f"| events, {density:.0%} | {forward} | | {by_weight} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    for layer in LAYERS:
        compare(*layer)
