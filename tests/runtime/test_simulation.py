import copy

import pytest
import torch
from specimens import BUILDERS, CLOCKLESS, Homemade, images, settle, specimen
from torch import nn

import deepspike as ds
from deepspike.analysis.cost import SILENT

CASES = [(name, "sync") for name in BUILDERS] + [(name, "async") for name in CLOCKLESS]


@pytest.mark.parametrize("name, mode", CASES)
def test_spikes_give_the_models_output_with_the_additions_that_the_profile_counts(name, mode):
    model, x = specimen(name), images()
    run, cost = ds.simulate(model, x, mode), ds.profile(model, x)
    torch.testing.assert_close(run.output, model(x), rtol=0, atol=1e-10)
    assert min(layer.rate for layer in cost.neurons) > SILENT
    counted = {layer.name: round(layer.accumulates * len(x)) for layer in cost.layers if layer.kind != "real"}
    assert counted == {name: traffic.additions for name, traffic in run.layers.items()}
    assert run.real_valued == [layer.name for layer in cost.layers if layer.kind == "real"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("sew_add", ["body.0.synapse"]),
        ("espikeformer", ["body.0.entry.synapse"]),
        ("espikeformer_large", ["body.0.entry.synapse", "head"]),
    ],
)
def test_layers_that_read_real_values_are_named(name, expected):
    assert ds.simulate(specimen(name), images()).real_valued == expected


def test_past_the_stem_a_convolution_meets_only_zeros_and_ones(monkeypatch):
    seen, currents = [], ds.graph.Conv.currents
    monkeypatch.setattr(ds.graph.Conv, "currents", lambda self, x, *rest: (seen.append(x), currents(self, x, *rest))[1])
    ds.simulate(specimen("sew_sfa"), images())
    assert len(seen) > 4 * 6
    assert all(x.unique().tolist() == [0, 1] for x in seen[1:])


@pytest.mark.parametrize("mode, peak", [("sync", 3), ("async", 7)])
def test_a_hand_worked_layer_has_front_loaded_trains_and_its_peak(mode, peak):
    model = nn.Sequential(ds.nn.SFA(4), nn.Linear(4, 2))
    run = ds.simulate(model, torch.tensor([[[0.2, 1.1, 2.0, 9.0], [0, 0, 0, 1]]]), mode, trains=True)
    assert run.trains["0"][:, 0].int().tolist() == [[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 1]]
    assert run.layers == {"1": ds.runtime.Traffic(events=8, peak=peak, additions=16)}


@pytest.mark.parametrize("name, reason", [("sew_add", "IF neurons"), ("espikeformer_carry", "decays")])
def test_a_network_that_needs_a_clock_is_refused_with_the_reason(name, reason):
    with pytest.raises(ds.InputError, match=f"needs a clock, at body.0.*{reason}"):
        ds.simulate(specimen(name), images(), "async")


def test_a_neuron_that_gives_real_values_is_not_taken_for_spikes():
    class Soft(ds.nn.Neuron):
        def step(self, current, state):
            return current.sigmoid(), state

    run = ds.simulate(settle(Homemade(Soft).double(), images()), images())
    assert not run.layers and "head.4" in run.real_valued


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("shape", [(1, 2, 8, 5, 5), (1, 2, 32, 5, 5), (1, 2, 16, 1, 1)])
def test_spikes_that_do_not_fit_a_synapse_are_refused(shape, mode):
    for synapse in ds.nn.Conv2d(16, 16, 3, padding=0), torch.nn.Linear(4, 4):
        with pytest.raises(ds.InputError):
            ds.simulate(torch.nn.Sequential(ds.nn.SFA(), synapse), torch.ones(shape), mode)


def test_the_simulator_checks_what_a_synapse_receives(monkeypatch):
    model = copy.deepcopy(specimen("sew_add"))
    monkeypatch.setattr(ds.graph.Fire, "forward", lambda self, x: x.sigmoid())
    with pytest.raises(ds.InputError, match=r"body\.1\.synapse\.0 receives values that are not spikes"):
        ds.simulate(model, images())


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_gate_at_the_kernels_centre_spares_the_additions_of_closed_positions(mode):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.neuron, self.conv, self.gate = ds.nn.SFA(2), ds.nn.Conv2d(1, 5, 3, bias=True), ds.nn.CentreGate(1)

        def forward(self, x):
            spikes = self.neuron(x)
            return self.gate(self.conv(spikes), spikes)

    model, x = Gated(), torch.tensor([[0.0, 0, 0, 0], [0, 2, 1, 0], [0, 0, 0, 0]]).view(1, 1, 1, 3, 4)
    run = ds.simulate(model, x, mode)
    torch.testing.assert_close(run.output, model(x))
    assert run.additions == ds.profile(model, x).accumulates == 2 * 3 * 5  # two open positions, each near 3 spikes
