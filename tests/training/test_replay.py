"""Training through CUDA graphs, held to training without them."""

import pytest
import torch

import deepspike as ds
from deepspike.training.replay import Replayed

MODELS = {
    "sew_tiny": {"precision": "float32", "optimizer": "sgd"},
    "espikeformer_tiny": {"precision": "bf16", "mixup": 0.5, "batch_size": 33, "clip_grad": 1.0},
    "rtformer_quick": {"precision": "fp16", "ema": 0.9},
}


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_replaying_trains_the_same_weights(model, tmp_path, monkeypatch):
    calls, call, weights = [], Replayed.__call__, []
    monkeypatch.setattr(Replayed, "__call__", lambda self, x: calls.append(len(weights)) or call(self, x))
    for replays in False, True:
        settings = {"model": model, "epochs": 2, "train_share": 0.2, "cuda_graph": replays} | MODELS[model]
        torch.manual_seed(0)
        ds.training.train(ds.recipes.load_recipe("digits", **settings), tmp_path / str(replays), quiet=True)
        weights.append(ds.load(tmp_path / str(replays)).state_dict())
    assert set(calls) == {1}
    torch.testing.assert_close(*weights, rtol=0, atol=0)
