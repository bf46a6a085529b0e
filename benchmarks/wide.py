"""Every feature, through Python and the command line, with the worst gaps first.

A gap is a time over its floor. The floor is the same network's multiply-accumulates at the rate of this CPU's float32
matrix product (three times for training), or one copy of a file. A command's floor adds the import of PyTorch.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn

import deepspike as ds
from deepspike.kernels.memory import keep_freed_memory

Case = tuple[str, Callable[[], object], float]
"""A name, what to time, and its floor in seconds."""

# Name, T, the image's side, and the large batch. No kernel was tuned on these sizes.
FAMILIES = [
    ("sew_resnet18", 1, 96, 16),
    ("sew_resnet18", 4, 72, 10),
    ("sew_7b", 16, 48, 10),
    ("espikeformer_5m", 1, 144, 10),
    ("rtformer_2_256", 8, 48, 10),
    ("espikeformer_seg_small", 1, 208, 10),
]


def seconds(run: Callable[[], object]) -> float:
    """The best of two turns, or of as many as fit in half a second, after one to warm up."""
    run()
    times = []
    while sum(times) < 0.5 or len(times) < 2:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def floor(model: nn.Module, x: Tensor) -> float:
    layers = ds.profile(model, x[:1]).layers
    steps = model.input.time_steps if x.ndim == 4 and not isinstance(model, ds.conversion.Converted) else 1
    return sum(layer.macs or layer.dense_macs * steps for layer in layers) * len(x) / MACS_A_SECOND


def train_step(model: nn.Module, *inputs: Tensor, **targets: object) -> None:
    with torch.enable_grad():
        out = model.train()(*inputs, **targets)
        (sum(out.values()) if targets else out.mean()).backward()
    model.zero_grad()


def stream(model: nn.Module, clip: Tensor, state: object = None) -> None:
    for frame in clip.split(1, 1):
        _, state = ds.stream(model, frame, state)


def recording(path: Path, count: int) -> Path:
    """An AEDAT 2.0 file of a DVS128's events, one each microsecond."""
    records = np.stack([np.random.default_rng(0).integers(2**15, size=count), np.arange(count)], 1)
    path.write_bytes(b"#!AER-DAT2.0\r\n" + records.astype(">u4").tobytes())
    return path


def in_python(home: Path) -> Iterator[Case]:
    for name, steps, side, large in FAMILIES:
        model = ds.create_model(name, time_steps=steps)
        for batch in 1, large:
            x = torch.randn(batch, model.input.channels, side, side)
            label, least = f"{name}, T = {steps}, {batch} × {side}²", floor(model, x)
            yield f"train {label}", partial(train_step, model, x), 3 * least
            yield f"deploy {label}", partial(ds.deploy(model), x), least
        yield f"profile {label}", partial(ds.profile, model, [x] * 4), 4 * least
        yield f"simulate {label}", partial(ds.simulate, model, x), least
    yield f"simulate async {label}", partial(ds.simulate, model, x, "async"), least

    model = ds.create_model("espikeformer_det_small", num_classes=3, masks=False)
    target = {"boxes": torch.tensor([[8.0, 8, 90, 70]]), "labels": torch.tensor([0])}
    for batch in 1, 10:
        x = torch.randn(batch, 3, 208, 272)
        least = floor(model.eval(), x)
        yield f"train detector, {batch} × 208×272", partial(train_step, model, x, targets=[target] * batch), 3 * least
        yield f"deploy detector, {batch} × 208×272", partial(ds.deploy(model), x), least

    model = ds.deploy(source := ds.create_model("sew_7b"))
    for side in 64, 240:
        clip = torch.poisson(torch.full((1, 16, 2, side, side), 0.1))
        yield f"stream sew_7b, 16 × {side}²", partial(stream, model, clip), floor(source, clip)

    ann = timm.create_model("resnet18").eval()
    for count in 8, 80:
        x = torch.randn(count, 3, 96, 96)
        least = floor(converted := ds.convert(ann, x[:8]), x)
        yield f"convert resnet18, {count} × 96²", partial(ds.convert, ann, x), 3 * least
        yield f"deploy converted resnet18, {count} × 96²", partial(ds.deploy(converted), x), least

    for count in 300_000, 30_000_000:
        path = recording(home / f"{count}.aedat", count)
        frame = lambda path=path: ds.events.to_frames(ds.events.read(path), size=(128, 128), time_steps=16)  # noqa: E731
        yield f"read and frame {count:,} events", frame, seconds(path.read_bytes)


def command(*words: object) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)


def on_the_command_line(home: Path) -> Iterator[Case]:
    """The jobs are small, so these times are mostly start-up."""
    start, ours = seconds(command("-c", "import torch")), partial(command, "-m", "deepspike")
    train = ours("train", "--epochs", 1, "--out", home / "run", "--overwrite")
    train()
    least = floor(ds.load(home / "run"), torch.randn(1, 1, 8, 8))
    yield "deepspike train, one epoch of digits", train, start + 3 * 1797 * least
    for engine in "trained", "deployed", "sync":
        run = ours("eval", home / "run", "--data", "digits", "--engine", engine)
        yield f"deepspike eval --engine {engine}", run, start + 359 * least
    yield "deepspike report", ours("report", home / "run", "--data", "digits"), start + 359 * least
    yield "deepspike export", ours("export", home / "run"), start

    for count in 2, 200:
        (home / f"photos{count}").mkdir()
        for index in range(count):
            Image.effect_noise((320, 240), 60).convert("RGB").save(home / f"photos{count}" / f"{index}.jpg")
        yield f"deepspike predict, {count} photos", ours("predict", home / "run", home / f"photos{count}"), start
    for name in "espikeformer_seg_small", "espikeformer_det_small":
        model = ds.create_model(name, num_classes=3).eval()
        model.preprocessing = {"size": 192, "longest": 768, "channels": 3, "mean": [0.5] * 3, "std": [0.25] * 3}
        ds.save(model, home / name)
        run = ours("predict", home / name, home / "photos2", "--out", home / "found")
        yield f"deepspike predict, {name}", run, start + floor(model, torch.randn(2, 3, 192, 256))

    convert = ours("convert", "resnet18.a1_in1k", "--data", home / "photos2", "--out", home / "snn", "--overwrite")
    yield "deepspike convert, 2 photos", convert, start
    path = recording(home / "clip.aedat", 1_000_000)
    ds.save(ds.create_model("sew_7b"), home / "events")
    yield "deepspike show", ours("show", path, "--out", home / "clip.png", "--overwrite"), start
    yield "deepspike predict --stream", ours("predict", home / "events", path, "--stream"), start


if __name__ == "__main__":
    parts = {"python": in_python, "commands": on_the_command_line}
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = flags.parse_args().parts
    keep_freed_memory()
    torch.manual_seed(0)
    square = torch.randn(2048, 2048)
    MACS_A_SECOND = 2048**3 / seconds(partial(torch.mm, square, square))
    rows = []
    with tempfile.TemporaryDirectory() as home, torch.no_grad():
        for name, run, least in (case for part in chosen for case in parts[part](Path(home))):
            rows.append((seconds(run) / least, least, name))
            print(f"{rows[-1][0]:7.1f}  {name}", file=sys.stderr)
    print("| Case | ms | Floor, ms | Gap |\n| --- | --: | --: | --: |")
    for gap, least, name in sorted(rows, reverse=True):
        print(f"| {name} | {gap * least * 1e3:,.1f} | {least * 1e3:,.1f} | {gap:.1f} |")
