import copy
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peers import in_spikingjelly
from specimens import BUILDERS, images, specimen
from torch import nn

import deepspike as ds
from deepspike.kernels.cpu.engine import synapses
from deepspike.runtime.stages import Stage


def hold_stages_to_their_twins(deployed, x):
    """Networks are chaotic, so each stage and its plain steps get the same inputs. Returns the stages."""
    stages = []

    def visit(step, arguments):
        output = step.layer(*arguments)
        if isinstance(step.layer, Stage):
            stages.append(step.layer)
            with ds.reference():
                expected = step.layer.plain(*(x.float() for x in arguments))
            for ours, theirs in zip(*(y if isinstance(y, tuple) else [y] for y in (output, expected)), strict=True):
                if ours.dtype == torch.uint8:
                    assert ours.shape == theirs.shape and (ours != theirs).sum() <= 1 + ours.numel() / 5000, step.name
                else:
                    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item())
        return output

    deployed.network_for(x).run([x], visit)
    return stages


@pytest.mark.parametrize("name", BUILDERS)
def test_a_deployed_model_equals_the_model_in_float64(name):
    model = specimen(name)
    torch.testing.assert_close(ds.deploy(model)(images()), model(images()), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize("steps", [None, 2], ids=["images", "frames"])
def test_the_engine_equals_the_plain_steps(name, weights, steps, monkeypatch):
    if name not in ("homemade", "own_neuron"):
        monkeypatch.setattr(Stage, "_step_by_step", lambda *_: pytest.fail("fell back"))
    deployed, x = ds.deploy(specimen(name), weights).float(), images(steps=steps, dtype=torch.float32)
    assert len(hold_stages_to_their_twins(deployed, x)) >= 4
    with ds.reference():
        expected = deployed(x)
    assert ((deployed(x) - expected).abs().amax(1) < 1e-3).sum() >= 2  # of 3; a spike may flip in one


def random_layer(seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    channels, kernel = draw([1, 3, 16, 22, 70, 130]), draw([1, 2, 3, 3, 5])
    outputs, groups = draw([(draw([1, 17, 32, 48, 64, 80, 96, 200]), 1)] * 3 + [(channels, channels)])
    conv = ds.nn.Conv2d(channels, outputs, kernel, draw([1, 1, 2, 3]), draw([0, 1, 2]), groups=groups, bias=True)
    conv.weight.data *= 4
    lif = ds.nn.LIF(3.0, reset_level=-0.2, threshold=0.3, decay_input=False)
    neuron = draw([ds.nn.IF(), ds.nn.IF(reset="soft"), lif, ds.nn.PLIF(), ds.nn.SFA(ties="up"), ds.nn.SFA(carry=0.5)])
    pool = ds.nn.MaxPool2d(draw([2, 3]), 2, 1, ceil_mode=draw([False, True]))
    x = torch.rand(draw([1, 3]), draw([1, 2]), channels, draw([5, 9, 20]), draw([5, 13]))
    squares = draw(
        [[], [ds.nn.MaxPool2d(draw([2, 3]), ceil_mode=True)], [ds.nn.MaxPool2d(2)] * (conv.stride[0] * kernel < 3)]
    )
    return nn.Sequential(ds.nn.SFA(3, divide=False), conv, *squares, neuron, pool), (x - draw([0, 0.7, 0.95])) * 20


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_gives_the_same_spikes_by_events_and_densely(seed, monkeypatch):
    model, x = random_layer(seed)
    outputs = []
    for cost in 0, 2:
        monkeypatch.setattr(synapses, "event_cost", lambda *_, cost=cost: cost)
        outputs.append(ds.deploy(model)(x))
    assert torch.equal(*outputs) and (outputs[0] != model(x)).sum() <= 2
    hold_stages_to_their_twins(ds.deploy(model, "int8"), x)


def test_integer_sums_are_exact_at_the_largest_counts_and_weights():
    conv = ds.nn.Conv2d(64, 20, 3)
    conv.weight.data = torch.randint_like(conv.weight, 2) * 254 - 127
    model, x = nn.Sequential(ds.nn.SFA(255, divide=False), conv), torch.full((1, 1, 64, 4, 4), 255.0)
    assert torch.equal(ds.deploy(model, "int8")(x), model(x))


def test_the_kernels_are_right_without_avx512(tmp_path):
    """Numba's generic target has neither masks nor byte dot products, as on AVX2 and Arm."""
    tests = [f"{__file__}::{test}" for test in dir(sys.modules[__name__]) if "geometry" in test or "exact" in test]
    tests.append(f"{Path(__file__).parents[1]}/kernels/test_synapses.py::test_training_by_events_on_any_geometry")
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTEST_XDIST_WORKER": "",
    }
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-n0", *tests], env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_int8_rounds_each_output_to_255_levels_but_not_the_stem():
    exact, rounded = (ds.deploy(specimen("sew_add"), weights).network.steps for weights in ("float32", "int8"))
    pairs = [(a.layer.weight, b.layer.weight) for a, b in zip(exact, rounded, strict=True) if a.name.endswith("se")]
    assert torch.equal(*pairs[0])
    before, after = (weight.flatten(1) for weight in pairs[-1])
    assert max(len(row.unique()) for row in after) <= 255 < min(len(row.unique()) for row in before)
    assert ((before - after).abs().amax(1) <= before.abs().amax(1) / 253.9).all()


@pytest.mark.parametrize("name", ["seven_blocks", "rtformer", "rtformer_per_step", "espikeformer_carry", "homemade"])
@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_the_engine_streams(name, weights):
    deployed, clip = ds.deploy(specimen(name), weights).float(), images(steps=3, dtype=torch.float32)
    _, state = ds.stream(deployed, clip[:, :1])
    torch.testing.assert_close(ds.stream(deployed, clip[:, 1:], state)[0], deployed(clip))


def test_a_deployed_model_is_its_own_copy_and_follows_its_own_weights():
    model, x = copy.deepcopy(specimen("sew_add")).float(), images(dtype=torch.float32)
    deployed, other = ds.deploy(model), ds.deploy(specimen("sew_add")).float()
    before = deployed(x)
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
    assert torch.equal(deployed(x), before) and torch.equal(pickle.loads(pickle.dumps(deployed))(x), before)
    other(x)
    other.load_state_dict(ds.deploy(model).state_dict())
    assert torch.equal(other(x), ds.deploy(model)(x)) and not torch.equal(other(x), before)


def test_bad_input_is_named():
    deployed, x = ds.deploy(specimen("sew_add")).float(), images(dtype=torch.float32)
    with pytest.raises(ds.InputError, match="NaN"):
        deployed(x * torch.nan)
    with pytest.raises(ds.InputError, match="takes 3 channels"):
        deployed(x[:, :2])
    with pytest.raises(ds.InputError, match="Unknown weights 'int4'"):
        ds.deploy(deployed, "int4")


@pytest.mark.parametrize("name", ["sew_add", "sew_sfa", "seven_blocks"])
def test_the_benchmarks_peer_is_the_same_network(name):
    model, clip = specimen(name), images(steps=3)
    expected = in_spikingjelly(copy.deepcopy(model))(clip.transpose(0, 1)).mean(0)
    torch.testing.assert_close(ds.deploy(model)(clip), expected, rtol=0, atol=1e-5)
