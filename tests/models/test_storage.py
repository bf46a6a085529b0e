import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves
from twins import scrambled

import deepspike as ds
from deepspike.cli import main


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


def test_a_hub_name_is_fetched_and_a_path_never_is(folder, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.append((name, *allow_patterns))
        return {"owner/model": str(folder)}[name]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(folder)
    (folder / "runs").mkdir()
    assert ds.load("owner/model").origin[0] == "sew_tiny"
    for local in "runs/mistyped", Path("owner/model"), "./owner/model":
        with pytest.raises(ds.InputError, match="not a saved model"):
            ds.load(local)
    assert asked == [("owner/model", "config.json", "model.safetensors")]
    with pytest.raises(ds.InputError, match="owner/other is no folder here"):
        ds.load("owner/other")


@pytest.mark.parametrize("kept", sorted((Path(__file__).parent / "saved").iterdir()), ids=lambda path: path.name)
def test_models_saved_by_earlier_releases_give_the_same_outputs(kept):
    """Never write these files again: if this fails, the loader needs a migration."""
    model, expected = ds.load(kept).double(), load_file(kept / "expected.safetensors")
    inputs = [expected.pop(key) for key in sorted(expected) if key.startswith("input")]
    outputs = {f"output{index}": x for index, x in enumerate(tree_leaves(model(*inputs)))}
    torch.testing.assert_close(outputs, expected)


def test_a_run_of_an_earlier_release_resumes(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "saved" / "espikeformer_run", tmp_path / "run")
    before = (out / "metrics.csv").read_text().splitlines()
    assert main(["train", "--resume", "--epochs", "2", "--out", str(out)]) == 0
    after = (out / "metrics.csv").read_text().splitlines()
    assert after[:2] == before and len(after) == 3


def test_settings_that_are_no_dictionary_are_not_blamed_on_a_neuron(tmp_path):
    model = ds.create_model("sew_tiny")
    model.preprocessing = ds.data.IMAGENET
    with pytest.raises(ds.InputError, match="asdict"):
        ds.save(model, tmp_path)
