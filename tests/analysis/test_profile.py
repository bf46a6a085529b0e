import copy
import json

import pytest
import torch
from specimens import Leaky, images, settle, specimen
from torch import nn

import deepspike as ds
from deepspike.analysis.counting import count_spikes
from deepspike.analysis.penalty import synaptic_load


def test_a_padded_strided_convolution_by_hand():
    # On 4 pixels, windows of 3 at stride 2 and padding 1 cover pixels {0, 1} and {1, 2, 3}: only pixel 1 is read twice.
    counts = torch.zeros(1, 1, 2, 4, 4)
    counts[0, 0, 0, 0, 0], counts[0, 0, 1, 1, 1], counts[0, 0, 0, 1, 3] = 1, 3, 2
    cost = ds.profile(nn.Sequential(ds.nn.SFA(4), ds.nn.Conv2d(2, 5, 3, 2)), counts, accumulate_pj=2.0, mac_pj=3.0)
    (layer,) = cost.layers
    assert (layer.kind, layer.accumulates, layer.macs) == ("count", (1 * 1 + 3 * 4 + 2 * 2) * 5, 0)
    assert (layer.dense_macs, layer.active_macs) == (4 * 5 * 18, (1 + 4 + 2) * 5)
    assert layer.rate == 6 / (32 * 4)
    assert cost.sub_step_rates == [3 / 32, 2 / 32, 1 / 32, 0]
    assert (cost.energy_mj, cost.ann_energy_mj) == pytest.approx((85 * 2e-9, 360 * 3e-9))


def test_attention_by_hand():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.neuron, self.product = ds.nn.SFA(4), ds.nn.AttentionProduct(2, 1.0)

        def forward(self, x):
            spikes = self.neuron(x)
            return self.product(spikes[:, :, :2], spikes[:, :, 2:4], spikes[:, :, 4:])

    # Two heads and two tokens. Each head has one channel of Q, one of K and two of V.
    query, key, value = [[1, 0], [2, 1]], [[2, 0], [1, 3]], [[1, 1], [0, 2], [4, 0], [1, 1]]
    x = torch.tensor(query + key + value).float().view(1, 1, 8, 1, 2)
    pairs = 2 * 1 + 0 * 3 + 1 * 5 + 3 * 1
    cost = ds.profile(Attend(), x)
    assert cost.accumulates == ds.simulate(Attend(), x).additions == pairs + 4 * 2
    assert cost.layers[0].dense_macs == 2 * 2 * 2 * 4 / 2 and cost.dense_macs == 0


@pytest.mark.parametrize(
    "name, options, macs, stem",
    [
        ("sew_resnet18", {"time_steps": 2}, 1_814_073_344, 118_013_952),
        ("sew_resnet50", {"time_steps": 1}, 4_089_184_256, 118_013_952),
        ("espikeformer_5m", {}, 1_877_828_096, 29_503_488),
        ("espikeformer_19m", {}, 7_200_095_424, 59_006_976),
        ("espikeformer_83m", {"distillation_head": True}, 29_174_554_624, 118_013_952),
    ],
)
def test_dense_macs_equal_those_of_the_authors_models(name, options, macs, stem):
    cost = ds.profile(ds.create_model(name, **options), torch.randn(1, 3, 224, 224), fold=name != "espikeformer_83m")
    assert (cost.dense_macs, cost.layers[0].macs) == (macs, stem)


def test_the_stem_is_billed_once_for_an_image_and_each_time_for_frames():
    model = specimen("sew_add")
    still, frames = ds.profile(model, images()), ds.profile(model, images()[:, None].repeat(1, 3, 1, 1, 1))
    assert still.macs == 14 * 18 * 16 * 27 and frames.macs == 3 * still.macs
    assert frames.accumulates == still.accumulates and frames.dense_macs == 3 * still.dense_macs
    assert [layer.kind for layer in still.layers[:5]] == ["real", "binary", "binary", "binary", "count"]


def test_batches_add_up_and_the_model_is_untouched():
    model, x = copy.deepcopy(specimen("espikeformer")).train(), images(5)
    before = copy.deepcopy(model.state_dict())
    whole = ds.profile(model, x)
    parts = ds.profile(model, ((batch, None) for batch in x.split(2)))
    assert parts.samples == 5 and parts.accumulates == pytest.approx(whole.accumulates)
    assert parts.sub_step_rates == pytest.approx(whole.sub_step_rates)
    assert parts.sub_step_rates == sorted(parts.sub_step_rates, reverse=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not any(layer._forward_hooks for layer in model.modules())


def test_every_form_of_the_result_says_what_it_leaves_out():
    cost = ds.profile(specimen("sew_add"), images())
    for text in repr(cost), json.dumps(cost.to_dict()):
        assert "memory traffic" in text and "skipping" in text
    assert cost.energy_mj < cost.zero_skipping_energy_mj < cost.ann_energy_mj


def test_a_layer_that_no_pass_knows_is_still_billed():
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2), nn.ReLU(), nn.Conv2d(4, 2, 1)).double()
    cost = ds.profile(model, images())
    assert [layer.macs for layer in cost.layers] == [14 * 18 * 3 * 4 * 4, 28 * 36 * 4 * 2]
    assert cost.layers[1].active_macs == pytest.approx(2 * (model[0](images()) > 0).sum().item() / 3)


def test_silent_and_saturated_layers_are_flagged():
    flags = [ds.profile(ds.nn.IF(), torch.full((2, 1, 4), level)).neurons[0].flag for level in (0.0, 0.6, 1.0)]
    assert flags == ["silent", "", "saturated"]


@pytest.mark.parametrize(
    "x, words", [([], "no samples"), ("photos", "not a str"), (images() * torch.nan, "not finite")]
)
def test_bad_samples_are_named(x, words):
    with pytest.raises(ds.InputError, match=words):
        ds.profile(specimen("sew_add"), x)


@pytest.mark.parametrize("name", ["sew_sfa", "espikeformer"])
def test_the_penalty_is_the_profiles_count_and_descending_it_cuts_that(name):
    model, x = copy.deepcopy(specimen(name)).float(), images().float()
    ds.nn.checkpoint_activations(model)
    before = ds.profile(model, x)
    layers = [layer for layer in before.layers[1:] if "head" not in layer.name]
    with synaptic_load(model) as load:
        model(x)
    assert load().item() == pytest.approx(sum(x.accumulates for x in layers) / sum(x.dense_macs for x in layers), 1e-3)
    load().backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert ds.profile(model, x).accumulates < 0.95 * before.accumulates


class Graded(Leaky):
    def step(self, current, state):
        spikes, state = super().step(current, state)
        return spikes * current, state


def test_the_penalty_counts_a_users_neurons_where_they_give_spikes():
    model, x = ds.create_model("sew_tiny", neuron=Leaky), images().float()
    settle(model, x)
    for changed in [], [unit for unit in model.modules() if isinstance(unit, ds.nn.Unit)][:1]:
        for unit in changed:
            unit.neuron = Graded()
        layers = [layer for layer in ds.profile(model, x).layers[:-1] if layer.kind != "real"]
        with synaptic_load(model) as load:
            model(x)
        expected = sum(x.accumulates for x in layers) / sum(x.dense_macs for x in layers) / model.input.time_steps
        assert load().item() == pytest.approx(expected, 1e-3) and load().requires_grad


@pytest.mark.parametrize("plain", [False, True])
def test_values_are_read_as_their_spikes(plain):
    codes = torch.randint(-255, 256, (2, 3, 37, 41)).movedim(-1, 1)
    bits = torch.stack([codes.abs() >> place & 1 for place in range(7, -1, -1)], 1)
    with ds.reference(plain):
        totals, each = count_spikes(codes.float(), [2.0**place for place in range(7, -1, -1)], 0.5, want_each=True)
        quarters, _ = count_spikes(torch.tensor([[0, 0.25, 0.5, 1]]), [0.25] * 4, 0.125)
    assert torch.equal(totals.long(), bits.sum((2, 3, 4))) and torch.equal(each.long(), bits.sum(1))
    assert quarters.tolist() == [[3, 2, 1, 1]]
