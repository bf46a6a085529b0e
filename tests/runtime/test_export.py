import copy
import sys

import nir
import numpy as np
import onnxruntime
import pytest
import torch
from specimens import images, settle, specimen
from spikingjelly.activation_based import nir_exchange
from torch import nn

import deepspike as ds
from deepspike.runtime.exporting import to_nir, to_onnx


def single(name):
    return copy.deepcopy(specimen(name)).float()


def agreeing(theirs, ours):
    """The samples with the same logits. In float32 a spike may flip in one."""
    return int((np.abs(theirs - ours.detach().numpy()).max(1) < 1e-3).sum())


@pytest.mark.parametrize("name", ["sew_iand_lif", "espikeformer", "rtformer", "own_neuron"])
def test_onnxruntime_gives_the_models_predictions_at_any_batch_size(name, tmp_path):
    model, path = single(name), tmp_path / "model.onnx"
    model.classes = ["a", "é", "c", "d", "e"]
    ds.export(model, path, images(1))
    session = onnxruntime.InferenceSession(path)
    assert [output.name for output in session.get_outputs()] == ["output"]
    assert session.get_modelmeta().custom_metadata_map["classes"] == '["a", "\\u00e9", "c", "d", "e"]'
    assert b"site-packages" not in path.read_bytes() and b"deepspike/" not in path.read_bytes()
    for count in 1, 7:
        x = images(count, dtype=torch.float32)
        assert agreeing(session.run(None, {"input": x.numpy()})[0], model(x)) >= count - count // 7


@pytest.mark.parametrize("name", ["rtformer_per_step", "resting"])
def test_an_exported_step_streams_from_a_state_of_zeros(name, tmp_path):
    model = settle(chain(lambda: ds.nn.LIF(reset_level=-0.3)), images().float()) if name == "resting" else single(name)
    clip = images(5, steps=3, dtype=torch.float32)
    ds.export(model, tmp_path / "step.onnx", clip, stream=True)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state = {x.name: np.zeros((5, *x.shape[1:]), np.float32) for x in session.get_inputs()[2:]}
    for t in range(3):
        y, *after = session.run(None, {"frame": clip[:, t].numpy(), "step": np.array(t)} | state)
        state = dict(zip(state, after, strict=True))
        assert agreeing(y, model(clip[:, : t + 1])) >= 4


def chain(neuron, pool=lambda: ds.nn.MaxPool2d(2)):
    def unit(before, after):
        return ds.nn.Unit(ds.nn.Conv2d(before, after, 3), ds.nn.BatchNorm(after), neuron())

    return ds.models.Classifier(nn.Sequential(unit(3, 8), pool(), unit(8, 6)), 6, 5, 3, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(ds.nn.IF),
        lambda: chain(lambda: ds.nn.PLIF(3.0, decay_input=False)),
        lambda: chain(ds.nn.LIF, lambda: ds.nn.MaxPool2d(3, 2, 1)),
        lambda: ds.create_model("sew_resnet18", num_classes=5),
    ],
    ids=["if", "plif", "padded pool", "sew_resnet18"],
)
def test_spikingjelly_runs_our_nir_file_to_the_same_spikes(make, tmp_path):
    model, x = settle(make(), images(8).float()), images(2).float()
    ds.export(model, tmp_path / "model.nir", x)
    theirs, spikes, outputs, state = nir_exchange.import_from_nir(tmp_path / "model.nir"), {}, [], None
    for name, layer in theirs.named_children():
        if name.endswith("neuron"):
            layer.register_forward_hook(lambda _, __, y, name=name: spikes.setdefault(name[5:], []).append(y[0]))
    for _ in range(4):
        y, state = theirs(x, state) if state else theirs(x)
        outputs.append(y)
    ours = {name.replace(".", "_"): train for name, train in ds.simulate(model, x, trains=True).trains.items()}
    assert spikes.keys() == ours.keys()
    for name, train in ours.items():
        assert train.any() and torch.equal(torch.stack(spikes[name]).bool(), train), name
    torch.testing.assert_close(torch.stack(outputs).mean(0), model(x), rtol=1e-4, atol=1e-4)


def test_a_max_pool_of_spikes_is_a_sum_pool_and_a_threshold(tmp_path):
    ds.export(chain(ds.nn.IF), tmp_path / "model.nir", images())
    nodes = nir.read(tmp_path / "model.nir").nodes
    kinds = "Input Conv2d IF SumPool2d IF Conv2d IF AvgPool2d Flatten Affine Output"
    assert [type(nodes[name]).__name__ for name in sorted(nodes)] == kinds.split()


@pytest.mark.parametrize(
    "name, words",
    [
        ("sew_add", r"body\.1\.synapse\.1.*max-pooling only of binary"),
        ("sew_iand_lif", r"body\.2\.last\.mul.*no mul"),
        ("espikeformer", r"body\.0\.entry\.neuron.*hard reset"),
        ("rtformer", "thresholds that change by step"),
    ],
)
def test_what_nir_cannot_express_is_refused_by_layer_name(name, words, tmp_path):
    with pytest.raises(ds.InputError, match=words):
        ds.export(specimen(name), tmp_path / "model.nir", images())
    assert not list(tmp_path.iterdir())


def test_a_file_that_differs_from_the_model_does_not_replace_the_old_one(tmp_path, monkeypatch):
    (tmp_path / "model.nir").write_text("old")
    neurons = to_nir._neurons
    monkeypatch.setattr(to_nir, "_neurons", lambda shape, threshold, *rest: neurons(shape, threshold * 1.2, *rest))
    with pytest.raises(ds.InputError, match=r"differs from the model at body\.0\.neuron"):
        ds.export(chain(ds.nn.IF), tmp_path / "model.nir", images())
    assert (tmp_path / "model.nir").read_text() == "old"


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ds.InputError, match=r"\.\[onnx\]"):
        ds.export(specimen("sew_add"), tmp_path / "model.onnx", images())


@pytest.mark.parametrize(
    "name", ["sew_add", "sew_iand_lif", "sew_mpbn", "rtformer", "sew_sfa", "espikeformer_large", "plif"]
)
def test_the_short_form_of_neurons_for_onnx_is_exact(name):
    plif = lambda: ds.nn.PLIF(3.0, decay_input=False, reset_level=-0.3)  # noqa: E731
    model = settle(chain(plif).double(), images()) if name == "plif" else specimen(name)

    def visit(step, arguments):
        if isinstance(step.layer, ds.graph.Fire):
            assert torch.equal(to_onnx._in_few_operations(step.layer, arguments), step.layer(*arguments))
            assert to_onnx._in_few_operations(step.layer, [arguments[0] * torch.nan]).isnan().all()
        return step.layer(*arguments)

    ds.graph.fold(ds.graph.trace(model)).run([images()], visit)


def test_a_step_of_one_channel_is_exported(tmp_path):
    body = ds.nn.Unit(ds.nn.Conv2d(1, 4, 3), ds.nn.BatchNorm(4), ds.nn.IF())
    ds.export(ds.models.Classifier(body, 4, 5, 1, 2), tmp_path / "step.onnx", torch.randn(3, 2, 1, 8, 8), stream=True)
