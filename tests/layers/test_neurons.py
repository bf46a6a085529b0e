import copy
import math

import pytest
import torch

import deepspike as ds
from deepspike.nn import IF, LIF, PLIF, SFA, BatchNorm, Unit


def test_hand_worked_lif():
    # Potentials: 0.75, 1.125 (fires), then from 0: 0.75, 1.125; after a soft reset, from 0.125: 0.8125, 1.156.
    assert LIF()(torch.full((4, 1), 1.5)).flatten().tolist() == [0, 1, 0, 1]
    assert IF(reset="soft")(torch.full((4, 1), 0.75)).flatten().tolist() == [0, 1, 1, 1]
    assert IF(reset="hard")(torch.full((4, 1), 0.75)).flatten().tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("kind", [ds.nn.ATan, ds.nn.Sigmoid, ds.nn.Rectangular, ds.nn.Triangular])
def test_a_surrogate_has_unit_area(kind):
    x = torch.linspace(-500, 500, 1_000_001, dtype=torch.float64)
    assert torch.trapezoid(kind(2.0).derivative(x), x).item() == pytest.approx(1, abs=3e-3)


@pytest.mark.parametrize(("ours", "theirs"), [("rectangular", "Rect"), ("triangular", "PiecewiseQuadratic")])
def test_against_spikingjelly(ours, theirs):
    peer = pytest.importorskip("spikingjelly.activation_based.neuron")
    surrogate = getattr(pytest.importorskip("spikingjelly.activation_based.surrogate"), theirs)(1.0)
    x, outcomes = (torch.randn(6, 200) * 2).requires_grad_(), []
    for layer in LIF(surrogate=ours, detach_reset=False), peer.LIFNode(surrogate_function=surrogate, step_mode="m"):
        spikes = layer(x)
        outcomes.append((spikes, torch.autograd.grad(spikes.sum(), x)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("make", [IF, LIF, PLIF, lambda: SFA(carry=1.0)])
def test_two_calls_agree_whatever_came_between(make):
    neuron, x = make(), torch.randn(4, 30) * 2
    first = neuron(x)
    neuron(torch.rand(3, 7))
    assert torch.equal(neuron(x), first)
    assert first.any()


def test_a_users_neuron_needs_only_its_step():
    class Refractory(ds.nn.Neuron):
        def step(self, current, fired):
            spikes = ds.nn.ATan()(current - 1) * (1 - fired)
            return spikes, spikes.detach()

    x = torch.ones(4, 1, requires_grad=True)
    spikes = Refractory()(x)
    assert spikes.flatten().tolist() == [1, 0, 1, 0]
    assert torch.autograd.grad(spikes.sum(), x)[0].flatten().tolist() == [1, 0, 1, 0]
    model = ds.create_model("sew_tiny", neuron=Refractory)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_subclasses_are_not_run_as_their_parents():
    class Gaussian(ds.nn.ATan):
        def derivative(self, x):
            return torch.exp(-x.square())

    class Doubling(IF):
        def step(self, current, state):
            return super().step(2 * current, state)

    x = torch.full((1, 1), 0.5, requires_grad=True)
    assert torch.autograd.grad(IF(surrogate=Gaussian())(x), x)[0].item() == pytest.approx(math.exp(-0.25))
    assert Doubling()(x).item() == 1


def test_a_hook_on_a_fused_neuron_sees_its_own_spikes():
    unit, seen = Unit(torch.nn.Identity(), BatchNorm(4), IF(), "add"), []
    x, shortcut = torch.randn(2, 3, 4, 5, 5), torch.full((2, 3, 4, 5, 5), 7.0)
    fused = copy.deepcopy(unit)(x, shortcut)
    unit.neuron.register_forward_hook(lambda _, __, spikes: seen.append(spikes))
    assert torch.equal(unit(x, shortcut), fused)
    assert torch.equal(seen[0], fused - 7)


def test_torch_func_gets_the_reference():
    x = torch.randn(3, 5, requires_grad=True)
    expected = torch.autograd.grad(LIF()(x).sum(), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: LIF()(x).sum())(x), expected)


def test_a_forked_loader_worker_can_run_a_neuron():
    x = torch.randn(4, 50_000)
    expected = LIF()(x)
    assert torch.equal(next(iter(torch.utils.data.DataLoader([x], None, num_workers=1, collate_fn=LIF()))), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LIF(tau=0.5), "tau"),
        (lambda: PLIF(tau=1), "tau"),
        (lambda: IF(reset="sofft"), "Did you mean 'soft'"),
        (lambda: IF(threshold=math.nan), "threshold"),
        (lambda: IF(surrogate="arctan"), "Did you mean 'atan'"),
        (lambda: SFA(levels=0), "levels"),
        (lambda: SFA(carry=2), "carry"),
        (lambda: IF()(torch.tensor(1.0)), r"\[T, ...\]"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ds.InputError, match=message):
        make()
