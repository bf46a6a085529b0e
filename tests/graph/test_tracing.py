"""A traced model computes what the model does, or is refused."""

import pytest
import torch
from specimens import images
from torch import nn

import deepspike as ds


class Wrapped(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.input, self.neuron, self.then = ds.nn.Input(3, 2), ds.nn.LIF(threshold=0.3), then

    def forward(self, x):
        return self.then(self.neuron(self.input(x)) * 2).mean(0)


def adds_under_another_name(spikes):
    same, width = spikes, spikes.shape[-1]
    wider = width
    wider += 1
    same += wider
    return spikes * width


def clears_a_slice(spikes):
    spikes[:, :, :1].zero_()
    return spikes


def test_a_change_in_place_reaches_every_name_of_a_tensor():
    model = Wrapped(adds_under_another_name)
    assert torch.equal(ds.deploy(model)(images()), model(images()))


def test_what_a_trace_would_lose_is_refused():
    with pytest.raises(ds.InputError, match="changed in place"):
        ds.deploy(Wrapped(clears_a_slice))
    model = Wrapped(torch.neg)
    model.neuron.register_forward_hook(lambda *call: call[-1] * 0)
    with pytest.raises(ds.InputError, match="forward hooks on neuron"):
        ds.simulate(model, images())


def test_an_input_that_does_not_fit_is_named_with_the_layer():
    snn = ds.convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), [images(8).float()])
    with pytest.raises(ds.InputError, match=r"\[3, 2, 14, 18\]\): at 0"):
        ds.deploy(snn)(images()[:, :2])


def test_weights_loaded_in_inference_mode_are_used():
    first, second, x = ds.create_model("sew_tiny"), ds.create_model("sew_tiny"), images().float() * 9
    with torch.inference_mode():
        deployed = ds.deploy(first)
        deployed(x)
        deployed.load_state_dict(ds.deploy(second).state_dict())
        assert torch.equal(deployed(x), ds.deploy(second)(x))


def test_a_detectors_ann_sees_a_still_image_once():
    def box_head(steps):
        model = ds.create_model("espikeformer_det_small", backbone="sew_tiny", time_steps=steps, proposals=4).eval()
        return [x.dense_macs for x in ds.profile(model, images(1).float()).layers if "trunk" not in x.name]

    assert box_head(1) == box_head(3) != []


class Failing(ds.graph.Layer):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        raise self.error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("std::bad_alloc"),
        RuntimeError("could not create a primitive"),
        RuntimeError("CUDA error: an illegal instruction was encountered"),
        torch.OutOfMemoryError("No block of that size is left"),
        NotImplementedError("No kernel for this type"),
    ],
    ids=repr,
)
def test_other_failures_are_not_blamed_on_the_input(error):
    with pytest.raises(type(error), match="at the network's step then"):
        ds.graph.trace(Wrapped(Failing(error)))(images())


def test_a_fault_in_a_pass_is_not_blamed_on_the_input():
    with pytest.raises(RuntimeError, match="size of tensor"):
        ds.graph.trace(Wrapped(torch.neg)).run([images()], lambda step, arguments: torch.ones(2) + torch.ones(3))
