import copy
import dataclasses
import math

import pytest
import torch

import deepspike as ds
from deepspike.recipes import Recipe, list_recipes, load_recipe, to_toml
from deepspike.training.optimisers import learning_rate, make_optimiser, orthogonalise, set_rates


@pytest.mark.parametrize("name", list_recipes())
def test_a_built_in_recipe_builds_its_model_and_survives_toml(name, tmp_path):
    recipe = load_recipe(name, data=str(tmp_path / "data"))
    with torch.device("meta"):
        ds.create_model(recipe.model, **recipe.model_options)
    (tmp_path / "copy.toml").write_text(to_toml(recipe), encoding="utf-8")
    assert load_recipe(tmp_path / "copy.toml") == recipe


def test_a_file_from_notepad_with_a_base_and_a_relative_path(tmp_path):
    text = '\ufeffbase = "cifar10"\r\nepochs = 3\r\ndata = "photos"\r\n[model_options]\r\njoin = "iand"\r\n'
    (tmp_path / "Mine.TOML").write_bytes(text.encode())
    changes = {
        "epochs": 3,
        "lr": 1,
        "data": str(tmp_path / "photos"),
        "model_options": {"join": "iand"},
    }
    expected = dataclasses.replace(load_recipe("cifar10"), name="Mine", description="", **changes)
    assert load_recipe(tmp_path / "Mine.TOML", lr=1) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 3", "Did you mean 'epochs'"),
        ("epochs = 0", "at least 1"),
        ("epochs = true", "whole number"),
        ('lr = "0.1"', "a number"),
        ("lr = nan", "at least 0"),
        ('optimizer = "adam"', "Did you mean 'adamw'"),
        ('base = "cifar"', "Did you mean 'cifar10'"),
        ("model = sew", "not TOML"),
    ],
)
def test_a_mistake_names_the_file_and_the_cure(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ds.InputError, match=f"mine.toml.*{message}"):
        load_recipe(tmp_path / "mine.toml")


def test_the_papers_schedule_is_pytorchs_cosine_by_epoch():
    recipe = load_recipe("sew_imagenet")
    optimiser = torch.optim.SGD([torch.zeros(1)], recipe.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, recipe.epochs)
    for epoch in range(recipe.epochs):
        assert learning_rate(recipe, epoch * 10 + 7, 10) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


def test_warm_up_linear_and_step_schedules_by_hand():
    linear = Recipe(lr=1, epochs=6, warmup_epochs=2, min_lr=0.2)
    assert [learning_rate(linear, step, 1) for step in range(6)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    stepped = Recipe(lr=1, epochs=6, schedule="step")
    assert [learning_rate(stepped, step, 1) for step in range(6)] == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    matrix = torch.randn(shape)
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalise(matrix[None])[0] @ vt.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-3)
    assert (core.diag() - 1).abs().max() < 0.35


@pytest.mark.parametrize("name", ["muon", "adamw", "lamb", "sgd"])
def test_every_optimiser_moves_every_parameter_downhill(name):
    model = ds.create_model("rtformer_small", width=32)
    optimiser, before = make_optimiser(model, Recipe(optimizer=name)), [p.detach().clone() for p in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    grads = [parameter.grad.clone() for parameter in model.parameters()]
    set_rates(optimiser, 0.01, 0.0)
    optimiser.step()
    for parameter, start, grad in zip(model.parameters(), before, grads, strict=True):
        assert -math.inf < ((parameter - start) * grad).sum() < 0


def test_muon_moves_kernels_of_one_shape_as_it_would_each_alone():
    together = torch.nn.Sequential(*(ds.nn.Conv2d(4, 6, 3) for _ in range(3)))
    alone = copy.deepcopy(together)
    for index, (one, other) in enumerate(zip(together.parameters(), alone.parameters(), strict=True)):
        one.grad = other.grad = torch.randn_like(one) * 10**index
    for model in together, *alone:
        optimiser = make_optimiser(model, Recipe())
        set_rates(optimiser, 0.1, 0.5)
        optimiser.step()
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
