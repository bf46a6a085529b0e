import json

import pytest
import torch
from twins import scrambled

import deepspike as ds


@pytest.fixture
def folder(tmp_path):
    ds.save(ds.create_model("sew_tiny"), tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "arguments", "dtype"),
    [
        ("sew_tiny", {"neuron": {"kind": "plif", "tau": 3.0}, "join": "iand", "norm": "tebn"}, torch.float32),
        ("espikeformer_tiny", {"levels": 8, "distillation_head": True}, torch.float64),
        ("rtformer_small", {"width": 64}, torch.float32),
    ],
)
def test_a_model_comes_back_whole(name, arguments, dtype, tmp_path):
    model, x = (
        scrambled(ds.create_model(name, num_classes=2, **arguments)).to(dtype),
        torch.randn(2, 3, 16, 16, dtype=dtype),
    )
    model.classes, model.preprocessing = ["café", "<b>"], {"size": 16}
    ds.save(model, tmp_path / "new" / "folder")
    state = torch.get_rng_state()
    loaded = ds.load(tmp_path / "new" / "folder")
    assert torch.equal(loaded(x), model.eval()(x))
    assert (loaded.classes, loaded.preprocessing) == (model.classes, model.preprocessing)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: setattr(model, "head", torch.nn.Linear(64, 3)),
        lambda model: setattr(model.body[0].neuron, "threshold", 0.5),
        lambda model: setattr(model.body[0], "neuron", ds.nn.LIF()),
    ],
)
def test_a_model_that_would_load_differently_is_not_saved(alter, tmp_path):
    model = ds.create_model("sew_tiny")
    alter(model)
    with pytest.raises(ds.InputError, match="altered"):
        ds.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_save_leaves_the_old_model(folder, monkeypatch):
    before = {file.name: file.read_bytes() for file in folder.iterdir()}

    def fill_the_disk(path, data):
        path.write_text("part")
        raise OSError("No space left on device")

    monkeypatch.setattr(type(folder), "write_bytes", fill_the_disk)
    with pytest.raises(ds.InputError, match="No space"):
        ds.save(ds.create_model("sew_small"), folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_config(f, format=2), "Upgrade"),
        (lambda f: edit_config(f, format=None), "no format version"),
        (lambda f: edit_config(f, arguments=[]), "malformed 'arguments'"),
        (lambda f: edit_config(f, model="sew_small"), "does not fit"),
        (lambda f: edit_config(f, classes=["one"]), "must be 10 names"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "truncated"),
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
    ],
)
def test_damage_is_named(damage, message, folder):
    damage(folder)
    with pytest.raises(ds.InputError, match=message):
        ds.load(folder)
