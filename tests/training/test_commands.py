"""The command, from training to prediction, on a small folder of coloured images."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import deepspike as ds
from deepspike.cli import main
from deepspike.training.learner import Learner
from deepspike.training.run_folder import RunFolder

COLOURS = {"[red]": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
QUICK = "--model", "sew_tiny", "--epochs", "4", "--batch-size", "8"


def write_images(root, colours, count=20):
    dice = np.random.default_rng(list(root.name.encode()))
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = dice.normal(colour, 25, (12, 12, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.PNG", compress_level=index % 9)
    return root


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), COLOURS)


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(["train", "--data", str(photos), "--out", str(out), *QUICK, "--ema", "0.9"]) == 0
    return out


@pytest.fixture
def run(capsys):
    def succeed(*arguments):
        capsys.readouterr()
        code, printed = main([*map(str, arguments), "--json"]), capsys.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out)

    return succeed


@pytest.fixture
def refusal(capsys):
    def fail(*arguments):
        capsys.readouterr()
        code, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert (code, printed.out) == (1, "")
        return printed.err.splitlines()[-1]

    return fail


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".lock"}


def weights(folder):
    return ds.load(folder).state_dict()


def test_the_default_run_learns_the_digits(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("train")
    assert result["samples"] == 359
    assert result["top1"] >= 0.97
    assert run("eval", "runs/digits", "--data", "digits")["top1"] == result["top1"]
    assert run("train", "--epochs", "1")["out"].endswith("digits-2")


def test_help_does_not_load_pytorch():
    code = "import sys\nfrom deepspike.cli import main\n"
    code += "try: main(sys.argv[1:])\nfinally: assert 'torch' not in sys.modules"
    for arguments in ["--help"], ["train", "--help"], ["eval", "--help"], ["recipes"]:
        assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True).stdout


def test_the_run_folder(trained):
    names = {
        "config.json",
        "model.safetensors",
        "checkpoint.pt",
        "recipe.toml",
        "metrics.csv",
        "curves.png",
        "trained_on.json",
    }
    assert set(contents(trained)) == names
    rows = list(csv.DictReader((trained / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["1", "2", "3", "4"]
    assert float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"])


def test_eval_on_the_training_folder_scores_only_what_was_held_out(run, trained, photos):
    assert run("eval", trained, "--data", photos)["samples"] == 6
    assert run("eval", trained, "--data", photos, "--split", "all")["samples"] == 60


def test_eval_matches_classes_by_name(run, refusal, trained, tmp_path):
    scores = run("eval", trained, "--data", write_images(tmp_path / "some", {"green": COLOURS["green"]}, 7))
    assert (scores["samples"], scores["top1"]) == (7, 1)
    assert "grey" in refusal("eval", trained, "--data", write_images(tmp_path / "other", {"grey": (99, 99, 99)}, 1))


def test_predict(run, refusal, trained, photos, tmp_path):
    predictions = run("predict", trained, photos / "[red]" / "0.PNG", photos / "green")["predictions"]
    assert [(p["label"], p["index"]) for p in predictions] == [("[red]", 0)] + [("green", 2)] * 20
    assert all(1 / 3 < p["probability"] <= 1 for p in predictions)
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    assert "broken.png" in refusal("predict", trained, tmp_path / "broken.png")


def test_init_keeps_the_body_and_the_rows_of_known_classes(run, trained, tmp_path):
    data = write_images(tmp_path / "new", {"green": COLOURS["green"], "yellow": (200, 200, 30)})
    run("train", "--init", trained, "--data", data, "--out", tmp_path / "frozen", "--epochs", "1", "--lr", "0")
    old, new = ds.load(trained), ds.load(tmp_path / "frozen")
    assert (new.classes, new.preprocessing) == (["green", "yellow"], old.preprocessing)
    assert torch.equal(new.head.weight[0], old.head.weight[2])
    torch.testing.assert_close(list(new.body.parameters()), list(old.body.parameters()), rtol=0, atol=0)
    assert run("train", "--init", trained, "--data", data, "--out", tmp_path / "tuned")["top1"] == 1


def test_fine_tuning_never_validates_on_what_the_first_run_trained_on(run, trained, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "more")
    for file in list(data.glob("*/*")):
        file.rename(file.with_name(f"renamed-{file.name}"))
    write_images(data, {"yellow": (200, 200, 30)}, 10)
    assert run("eval", trained, "--data", photos)["samples"] == 6
    result = run("train", "--init", trained, "--data", data, "--out", tmp_path / "run", "--epochs", "1", "--seed", "1")
    # Six that neither run trained on, and one of the new class.
    assert result["samples"] == run("eval", tmp_path / "run", "--data", data)["samples"] == 7


def test_a_folder_in_use_or_inside_the_data_is_refused(refusal, photos, tmp_path):
    with RunFolder(tmp_path).lock(0):
        assert "Another run" in refusal("train", "--data", photos, *QUICK, "--out", tmp_path)
    assert "inside the data" in refusal("train", "--data", photos, "--out", photos / "run")


def test_resume_finds_the_latest_run_and_notices_an_edited_recipe(run, refusal, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = tmp_path / "mine.toml"
    recipe.write_text(f"data = {json.dumps(str(photos))}\nmodel = 'sew_tiny'\nepochs = 1\n")
    first = run("train", recipe)
    assert run("train", "--resume") == run("train", recipe, "--resume") == first
    recipe.write_text(recipe.read_text() + "lr = 0.001")
    assert "differ in lr" in refusal("train", recipe, "--resume")


def test_a_run_is_replaced_only_when_asked(run, refusal, trained, photos, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert "--overwrite" in refusal("train", "--data", photos, "--out", out)
    assert "no data" in refusal("train", "--data", tmp_path / "typo", "--out", out, "--overwrite")
    assert "starts from" in refusal("train", "--data", photos, "--init", out, "--out", out, "--overwrite")
    assert "cannot change" in refusal("train", "--out", out, "--resume", "--seed", "1")
    assert "not the data" in refusal("train", "--out", out, "--resume", "--data", "digits")
    assert contents(out) == before
    run("train", "--epochs", "1", "--out", out, "--overwrite")
    assert len(ds.load(out).classes) == 10
    assert (out / "notes.txt").exists()
    assert not (out / "trained_on.json").exists()


def interrupt_at(monkeypatch, step, act):
    original = Learner.step

    def interrupted(self, images, labels, rate, number):
        return original(self, act(images) if number == step else images, labels, rate, number)

    monkeypatch.setattr(Learner, "step", interrupted)


@pytest.mark.parametrize(
    "options", [["--ema", "0.9"], ["--optimizer", "lamb", "--mixup", "0.5", "--loss", "tet", "--accumulate", "3"]]
)
def test_a_non_finite_loss_stops_the_run_which_resumes_to_the_same_weights(
    options, run, refusal, photos, tmp_path, monkeypatch
):
    arguments = "train", "--data", photos, *QUICK, *options
    run(*arguments, "--out", tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 14, lambda images: images * torch.nan)
        assert "checkpoint of epoch 2" in refusal(*arguments, "--out", tmp_path / "broken")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "broken").values())
    run("train", "--out", tmp_path / "broken", "--resume")
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_truncated_checkpoint_is_named(refusal, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "checkpoint.pt").write_bytes((out / "checkpoint.pt").read_bytes()[:5000])
    assert "checkpoint.pt is truncated" in refusal("train", "--out", out, "--resume")


def test_tensorboard_gets_the_metrics(run, photos, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = run("train", "--data", photos, *QUICK, "--out", tmp_path, "--tensorboard", "--precision", "bf16")
    points = reader.EventAccumulator(str(tmp_path / "deepspike")).Reload().Scalars("val_loss")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert points[-1].value == pytest.approx(result["loss"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "cifar1"], "Did you mean 'cifar10'"),
        (["train", "cifar10"], "--data"),
        (["train", "--model", "sew_tinny"], "Did you mean 'sew_tiny'"),
        (["train", "--model-options", "jion=and"], "Did you mean 'join'"),
        (["train", "--epochs", "0"], "epochs must be"),
        (["train", "--resume", "--out", "typo", "--lr", "0.01"], "no run to resume"),
        (["eval", "nowhere", "--data", "digits"], "not a saved model"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, message, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*arguments)
    assert not list(tmp_path.iterdir())


def test_the_catalogues(run):
    assert {"name": "sew_7b", "parameters": 130_426}.items() <= next(
        m for m in run("models")["models"] if m["name"] == "sew_7b"
    ).items()
    assert "cifar10" in [recipe["name"] for recipe in run("recipes")["recipes"]]
    assert run("recipes", "sew_imagenet")["epochs"] == 320


@pytest.mark.parametrize("flags", [(), ("--image-size", "12", "--pixel-statistics", "imagenet")])
def test_damaged_photos_are_named_in_one_run(refusal, tmp_path, flags):
    data = write_images(tmp_path / "photos", COLOURS, 3)
    damaged = [data / name / "cut.jpg" for name in COLOURS]
    for file in damaged:
        file.write_text("<html>")
    message = refusal("train", "--data", data, "--out", tmp_path / "run", *flags)
    assert [message.count(str(file)) for file in damaged] == [1, 1, 1]


def test_copies_of_a_photo_are_not_on_both_sides_of_the_split(run, tmp_path):
    data = write_images(tmp_path / "photos", COLOURS, 10)
    for file in list(data.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    result = run("train", "--data", data, "--out", tmp_path / "run", "--model", "sew_tiny", "--epochs", "1")
    assert result["samples"] == run("eval", tmp_path / "run", "--data", data)["samples"] <= 12


def test_files_that_only_share_their_middle_are_not_copies(run, tmp_path):
    for index in range(40):
        pixels = np.full((80, 80, 3), 255, np.uint8)
        pixels[0] = index
        (folder := tmp_path / "scans" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels if index < 16 else pixels * 0 + index).save(folder / f"{index}.bmp")
    settings = "--model", "sew_tiny", "--epochs", "1", "--image-size", "8", "--holdout", "0.2"
    assert run("train", "--data", tmp_path / "scans", "--out", tmp_path / "run", *settings)["samples"] == 8


def test_near_misses_get_their_own_cure(refusal, trained, photos, tmp_path):
    (tmp_path / "photos.zip").touch()
    assert "Unpack it" in refusal("train", "--data", tmp_path / "photos.zip")
    assert f"Give {trained}." in refusal("predict", trained / "model.safetensors", photos)
    assert "Check the path" in refusal("predict", trained, tmp_path / "mistyped.jpg")
    with pytest.raises(ds.InputError, match="Call your own"):
        ds.training.predict(torch.nn.Flatten(), [photos / "green" / "0.PNG"])
