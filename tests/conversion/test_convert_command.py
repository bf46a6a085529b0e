"""`deepspike convert` as a user runs it, and then every other command on what it saved."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import deepspike as ds
from deepspike.cli import main
from deepspike.training.pretrained import by_name

ANN = "test_resnet"
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 50, 40)}


def command(capsys, *words):
    status = main([*map(str, words), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out) if status == 0 else err


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Class folders of noisy colours, a small ANN's weights, its class names, and the ANN converted."""
    home, dice = tmp_path_factory.mktemp("convert"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (home / "photos" / name).mkdir(parents=True)
        for index in range(8):
            pixels = dice.normal(colour, 30, (40, 48, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(home / "photos" / name / f"{index}.png")
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(ANN, num_classes=4).state_dict(), home / "ann.safetensors")
    (home / "names.txt").write_text("red\ngreen\nblue\ngrey\n")
    words = f"convert {ANN} --weights {home}/ann.safetensors --classes {home}/names.txt --data {home}/photos"
    assert main([*words.split(), "--out", str(home / "snn")]) == 0
    return home


def test_the_saved_model_is_the_ann(home, capsys):
    snn, ann = ds.load(home / "snn"), timm.create_model(ANN, num_classes=4, checkpoint_path=home / "ann.safetensors")
    file = home / "photos" / "red" / "0.png"
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(ann))
    expected = ann.eval()(transform(Image.open(file))[None])[0].softmax(0)
    (prediction,) = command(capsys, "predict", home / "snn", file)["predictions"]
    assert prediction["label"] == snn.classes[expected.argmax()]
    assert prediction["probability"] == pytest.approx(expected.max().item(), abs=0.005)
    quality = json.loads((home / "snn" / "conversion.json").read_text())
    assert (quality["calibration_samples"], quality["samples"], quality["time_steps"]) == (18, 6, 8)
    assert 0 < quality["layer_errors"]["act1.relu"] < 0.02


def test_every_engine_and_the_export_follow_it(home, capsys, tmp_path):
    snn = ds.load(home / "snn")
    x = torch.stack([ds.data.Preprocessing.from_dict(snn.preprocessing).load(f) for f in home.glob("photos/*/0.png")])
    expected = snn(x).detach()
    assert main(["export", str(home / "snn"), "--format", "onnx", "--out", str(tmp_path / "snn.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "snn.onnx")
    outputs = [torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.contiguous().numpy()})[0])]
    for found in outputs + [ds.runtime.with_engine(snn, name)(x) for name in ("deployed", "int8", "sync")]:
        assert (found - expected).norm() < 0.03 * expected.norm()
    capsys.readouterr()
    assert command(capsys, "eval", home / "snn", "--data", home / "photos")["samples"] == 24


def test_fine_tuning_reaches_the_first_layer_and_learns_new_classes(home, capsys, tmp_path):
    words = "--image-size", 32, "--time-steps", 6, "--epochs", 25, "--lr", 0.03, "--out", tmp_path / "tuned"
    assert command(capsys, "train", "--init", home / "snn", "--data", home / "photos", *words)["top1"] == 1
    before, after = ds.load(home / "snn"), ds.load(tmp_path / "tuned")
    assert (after.classes, after.input.time_steps) == (list(COLOURS), 6)
    assert 0 < (next(after.parameters()) - next(before.parameters())).abs().max() < 0.05


def test_loose_images_and_a_torchvision_model(home, capsys, tmp_path):
    torch.save(torchvision.models.shufflenet_v2_x0_5(num_classes=2).state_dict(), tmp_path / "ann.pth")
    words = "--weights", tmp_path / "ann.pth", "--data", home / "photos" / "red", "--out", tmp_path / "snn"
    result = command(capsys, "convert", "torchvision:shufflenet_v2_x0_5", *words, "--time-steps", "auto", "--images", 2)
    assert (result["calibration_samples"], result["samples"], result["agreement"]) == (2, 6, 1)
    assert ds.load(tmp_path / "snn").preprocessing["crop_fraction"] == 0.875


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet_18", "Did you mean 'resnet18'"),
        ("test_efficientnet", "no spiking form: bn1.act.silu"),
        (f"{ANN} --time-steps 0", "time_steps"),
        (f"{ANN} --data nowhere", "no data at"),
        (f"{ANN} --out snn", "--overwrite"),
        (f"{ANN} --weights names.txt", "names.txt"),
        ("resnet10t --weights ann.safetensors", "does not fit resnet10t"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(home, capsys, monkeypatch, words, message):
    monkeypatch.chdir(home)
    name, *rest = words.split()
    assert message in command(capsys, "convert", name, "--data", "photos", "--out", "other", *rest)
    assert not (home / "other").exists()


def test_a_timm_model_may_be_named_as_on_the_hub():
    assert by_name(f"timm/{ANN}", published=False).preprocessing == by_name(ANN, published=False).preprocessing
