"""The GPU check: the GPU tests, then a bf16 training step of each family beside its peers, within eight minutes.

The contenders compile while the tests run, and are timed afterwards. One that is too late is named and left out.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import seven_block_net
import sew_resnet
import spiking_transformers
import torch
from harness import race, report

_TESTS = [sys.executable, "-m", "pytest", "-q", "-n6", "--dist=worksteal", "-rf", "--tb=short", "-m", "gpu"]
_SECONDS_TO_GET_READY = 300


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument(
        "--batch", type=int, default=32, help="for ResNets; 7B-Net takes half, and Transformers twice it"
    )
    batch = flags.parse_args().batch
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. `pytest` checks the GPU kernels as far as a CPU can.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # each compiling process would take every core
    start, cases = time.time(), {}
    for script, settings in (
        (sew_resnet, f"--depths 18 50 --batch {batch}"),
        (seven_block_net, f"--time-steps 16 --batch {batch // 2}"),
        (spiking_transformers, f"--batch {2 * batch}"),
    ):
        options = script.arguments().parse_args(f"--dtypes bf16 --turns 3 {settings}".split())
        cases |= script.cases(options)
    options.deadline = start + _SECONDS_TO_GET_READY
    with subprocess.Popen(_TESTS, cwd=Path(__file__).parents[1]) as tests:

        def end_tests() -> None:
            with suppress(subprocess.TimeoutExpired):
                tests.wait(max(0, options.deadline - time.time()))
            tests.terminate()

        everyone = {(title, name): make for title, contenders in cases.items() for name, make in contenders.items()}
        results = race(everyone, options, before_timing=end_tests)
    for title in sorted(cases, key=lambda title: not results[title, "deepspike"]):  # a failure of ours ends the report
        report(title, {name: results[title, name] for name in cases[title]})
    print(f"\n{time.time() - start:.0f} s in all")
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
