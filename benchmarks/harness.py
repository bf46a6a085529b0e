"""Times contenders against each other.

Each lives in a process of its own, so that it has its own peak memory and compiler state. They take turns, so
that a machine whose speed drifts is fair to all.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.kernels.convolution import cpu_gains_from_bfloat16
from deepspike.kernels.memory import keep_freed_memory

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
MIB = 2**20
_MIN_TURN_SECONDS = 0.3


@dataclass
class Job:
    """A step is `forward()`, then `finish` on what that gave. Memory kept for backward excludes `resident`."""

    forward: Callable[[], Tensor]
    finish: Callable[[Tensor], object]
    resident: list[Tensor]

    def step(self) -> None:
        self.finish(self.forward())


Cases = dict[str, dict[str, Callable[[], Job]]]
"""The contenders under each table's title."""


@dataclass
class Result:
    kept_mib: float
    peak_mib: float
    turns_ms: list[float] = field(default_factory=list)
    replayed_ms: float | None = None
    """As one CUDA graph, if the step can be one."""

    @property
    def ms(self) -> float:
        return statistics.median(self.turns_ms)


def training_job(model: nn.Module, logits: Callable[[], Tensor], dtype: str, after: Callable[[], object] = list) -> Job:
    """Forward under autocast, cross-entropy, backward and an SGD step too small to change the firing rates."""
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    device = next(model.parameters()).device

    def forward() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bf16"):
            out = logits().float()
        return nn.functional.cross_entropy(out, torch.arange(len(out), device=device) % out.shape[1])

    def finish(loss: Tensor) -> None:
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        after()

    return Job(forward, finish, list(model.state_dict().values()))


def inference_job(forward: Callable[[Tensor], object], x: Tensor) -> Job:
    return Job(torch.no_grad()(lambda: forward(x)), id, [])


def _kept_bytes(job: Job) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = job.forward()
    job.finish(out)
    resident = {tensor.untyped_storage().data_ptr() for tensor in job.resident}
    return sum(size for address, size in storages.items() if address not in resident)


def _measure_memory(job: Job, on_gpu: bool) -> Result:
    if on_gpu:
        # cuDNN keeps its choices apart by this flag, so it times its algorithms now that the GPU is quiet.
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        job.step()
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of compiling
    kept = _kept_bytes(job)
    if on_gpu or sys.platform != "linux":
        return Result(kept / MIB, torch.cuda.max_memory_allocated() / MIB if on_gpu else 0)
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return Result(kept / MIB, int(peak_kib) / 1024)


def turn_ms(step: Callable[[], object], on_gpu: bool) -> float:
    if on_gpu:
        step()
        torch.cuda.synchronize()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < _MIN_TURN_SECONDS:
        step()
        steps += 1
        if on_gpu and steps % 16 == 0:
            torch.cuda.synchronize()  # or the queue would grow to many seconds of work
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps * 1e3


def replayed_ms(job: Job, turns: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job.step()
    return statistics.median(turn_ms(graph.replay, True) for _ in range(turns))


def _serve(make: Callable[[], Job], options: argparse.Namespace, pipe: Connection) -> None:
    on_gpu = options.device == "cuda"
    if options.keep_freed_memory:
        keep_freed_memory()
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # nothing that has used the default stream can be captured
        torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    job = make()
    job.step()
    orders = {
        "memory": partial(_measure_memory, job, on_gpu),
        "time": partial(turn_ms, job.step, on_gpu),
        "replay": partial(replayed_ms, job, options.turns),
    }
    reply: object = "ready"
    while True:
        if on_gpu:
            torch.cuda.empty_cache()  # the next contender needs the room
        pipe.send(reply)
        reply = orders[pipe.recv()]()


def race(
    contenders: dict[Any, Callable[[], Job]], options: argparse.Namespace, before_timing: Callable[[], object] = list
) -> dict[Any, Result | None]:
    """Each contender's result, or None if it fails or is not ready by `options.deadline`."""
    context, processes, pipes = multiprocessing.get_context("spawn"), {}, {}
    on_gpu = options.device == "cuda"

    def ask(name: Any, order: str | None) -> Any:
        with suppress(EOFError, OSError):
            if order:
                pipes[name].send(order)
            if order or pipes[name].poll(options.deadline and max(0, options.deadline - time.time())):
                return pipes[name].recv()
        processes.pop(name).kill()

    try:
        for name, make in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(target=_serve, args=(make, options, theirs))
            processes[name].start()
            theirs.close()
            if not on_gpu:
                ask(name, None)
        for name in contenders if on_gpu else ():  # a GPU's host has the cores to compile them side by side
            ask(name, None)
        before_timing()
        results = {name: ask(name, "memory") for name in list(processes)}
        for _ in range(options.turns):
            for name in list(processes):
                results[name].turns_ms.append(ask(name, "time"))
        results = {name: results[name] for name in processes}
        for name in list(processes) if on_gpu else ():
            results[name].replayed_ms = ask(name, "replay")
    finally:
        for process in processes.values():
            process.kill()
    return {name: results.get(name) for name in contenders}


def _beside(theirs: float | None, ours: float | None, form: str) -> str:
    return f"{theirs:{form}} | {theirs / ours:.2f}" if theirs and ours else " | "


def report(title: str, results: dict[str, Result | None]) -> None:
    """A Markdown table. Each ratio is that row's figure over deepspike's, so above 1 favours deepspike."""
    ours = results["deepspike"]
    if ours is None:
        sys.exit(f"error: deepspike failed or ran out of time on {title}")
    columns = {"ms": "ms", "replayed_ms": "as a CUDA graph, ms", "kept_mib": "kept, MiB", "peak_mib": "peak, MiB"}
    columns = {key: heading for key, heading in columns.items() if getattr(ours, key)}
    print(f"\n| {title} | {' | ratio | '.join(columns.values())} | ratio |\n| --- |{' --: | --: |' * len(columns)}")
    for name, r in results.items():
        cells = (_beside(getattr(r, key), getattr(ours, key), ".1f" if "ms" in key else ".0f") for key in columns)
        print(f"| {name} | {' | '.join(cells) if r else 'failed or ran out of time'} |", flush=True)


def compare(cases: Cases, options: argparse.Namespace) -> None:
    for title, contenders in cases.items():
        report(title, race(contenders, options))


def dtype_label(dtype: str, options: argparse.Namespace) -> str:
    """Without the hardware PyTorch emulates bf16 slowly while we convolve in float32, so the ratio says little."""
    emulated = dtype == "bf16" and options.device == "cpu" and not cpu_gains_from_bfloat16()
    return "bf16 (emulated on this CPU)" if emulated else dtype


def parser(description: str | None) -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(description=description)
    common.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    common.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    common.add_argument("--turns", type=int, default=5, help="timed turns for each contender; the median counts")
    common.add_argument(
        "--keep-freed-memory", action="store_true", help="give every contender the allocator of `deepspike train`"
    )
    common.set_defaults(deadline=None)
    return common
