"""Real processes: two gloo ranks on loopback, and runs that are killed."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import two_ranks
from accelerate.state import AcceleratorState

import deepspike as ds

COMMAND = Path(sys.executable).with_name("deepspike")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    return [sys.executable, "-m", "torch.distributed.run", *map(str, options + arguments)]


def finish(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # accelerate remembers its device for the whole process.
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_two_ranks_equal_one_process_on_the_joined_batch(tmp_path):
    alone = two_ranks.outcomes()
    finish(torchrun(two_ranks.__file__, tmp_path))
    for rank in 0, 1:
        together = torch.load(tmp_path / f"{rank}.pt")
        for case in two_ranks.CASES:
            torch.testing.assert_close(together[case], alone[case], rtol=1e-4, atol=1e-5)
        for samples in 1, 21:
            assert together[samples]["samples"] == samples
            assert together[samples] == pytest.approx(alone[samples], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(ranks, tmp_path):
    def command(*arguments):
        arguments = COMMAND, "train", "--json", *map(str, arguments)
        return torchrun("--no-python", *arguments) if ranks == 2 else arguments

    settings = "--epochs", 4, "--ema", 0.9, "--shift", 1, "--time-steps", 2, "--device", "cpu"
    unbroken = json.loads(finish(command(*settings, "--out", tmp_path / "unbroken")).stdout)

    out = tmp_path / "killed"
    process = psutil.Popen(command(*settings, "--out", out), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (out / "checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    for victim in [process, *process.children(recursive=True)]:
        victim.kill()
    process.wait()
    assert len(torch.load(out / "checkpoint.pt")["history"]) < 4

    resumed = finish(command("--resume", "--out", out))
    assert json.loads(resumed.stdout) == unbroken | {"out": str(out)}
    assert resumed.stderr.count("epoch 4/4") == 1
    assert "epoch 1/4" not in resumed.stderr
    assert "strides" not in resumed.stderr
    torch.testing.assert_close(ds.load(out).state_dict(), ds.load(tmp_path / "unbroken").state_dict(), rtol=0, atol=0)
