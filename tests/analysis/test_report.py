import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image

import deepspike as ds
from deepspike.analysis import plots
from deepspike.cli import main

CLASSES = ["<img src=x onerror=alert(1)>", "$x^$ & 猫"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("<b>report")
    for name, count in zip(CLASSES, (3, 2), strict=True):
        (root / "data" / name).mkdir(parents=True)
        for index in range(count):
            Image.effect_noise((16, 16), 60).convert("RGB").save(root / "data" / name / f"{index}.png")
    model = ds.create_model("sew_tiny", num_classes=2, neuron="sfa", time_steps=1)
    model.classes, model.preprocessing = CLASSES, {"size": 16, "channels": 3, "mean": [0.5] * 3, "std": [0.1] * 3}
    model.head.bias.data = torch.tensor([50.0, 0])
    model.body[-1].last.norm.bias.data.fill_(-50)
    ds.save(model, root / "model")
    return root / "model", root / "data"


def test_the_page_stands_alone_flags_silence_and_keeps_names_as_text(folders, capsys):
    model, data = folders
    assert main(["report", str(model), "--data", str(data), "--json"]) == 0
    result, page = json.loads(capsys.readouterr().out), (model / "report.html").read_text("utf-8")
    assert (result["samples"], result["top1"]) == (5, 0.6)
    assert result["energy_mj"] == pytest.approx((result["macs"] * 4.6 + result["accumulates"] * 0.9) * 1e-9)
    assert "body.4.last.neuron is silent" in page and "memory traffic" in page and "&lt;b&gt;report" in page

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {tag for tag, _ in tags} & {"b", "script", "link", "a"}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 6 and all(source.startswith("data:") for source in sources)
    texts = [text.strip() for text in ElementTree.fromstring(base64.b64decode(sources[0].split(",")[1])).itertext()]
    assert {CLASSES[1], "3", "2"} <= set(texts) and any(text.startswith("<img src") for text in texts)


@pytest.mark.parametrize("engine", ["deployed", "int8", "sync", "async"])
def test_eval_gives_the_same_loss_on_every_engine(folders, capsys, engine):
    losses = []
    for name in "trained", engine:
        assert main(["eval", str(folders[0]), "--data", str(folders[1]), "--engine", name, "--json"]) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[1] == pytest.approx(losses[0], abs=0.01)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["report", "--data", "DATA", "--out", "config.json"], r"ending in \.html"),
        (["report", "--data", "DATA", "--mac-pj", "-1"], "mac_pj"),
        (["export", "--format", "nir"], r"NIR cannot express body\.0\.neuron"),
        (["export", "--out", "model.nir"], r"ending in \.onnx"),
        (["export", "--size", "0", "9"], "--size"),
    ],
)
def test_bad_flags_are_named(folders, capsys, arguments, words):
    command, *flags = (str(folders[1]) if word == "DATA" else word for word in arguments)
    assert main([command, str(folders[0]), *flags]) == 1
    assert re.search(words, capsys.readouterr().err)


def test_of_many_classes_the_confusion_matrix_shows_the_confused():
    pairs = {(index, index): 9 for index in range(500)} | {(400, 7): 4}
    axes = plots.confusion(pairs).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert len(names) == 30 and axes.images[0].get_array()[names.index("400"), names.index("7")] == 4


def test_images_without_labels_are_profiled_but_not_scored(folders, capsys, tmp_path):
    images, page = folders[1] / CLASSES[0], tmp_path / "page.html"
    assert main(["report", str(folders[0]), "--data", str(images), "--out", str(page), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["split"]) == (3, "unlabelled") and "top1" not in result
    assert "Not scored" in page.read_text("utf-8")
