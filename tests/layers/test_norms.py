"""Each norm against PyTorch's batch norm over the values that it should pool."""

import pytest
import torch
from torch.nn import functional
from twins import scrambled

import deepspike as ds
from deepspike.nn import BNTT, LIF, MPBN, TEBN, TSBN, BatchNorm, TdBN, Unit

X = torch.randn(4, 3, 5, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 2 + 1


def standardised(steps):
    """The last of `steps` [T, B, C, H, W], under the statistics of them all."""
    return functional.batch_norm(steps.flatten(0, 1), None, None, training=True).unflatten(0, steps.shape[:2])[-1]


def per_channel(row):
    return row[:, None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batch_norm_is_pytorchs_over_time_and_batch(dtype):
    ours, theirs = scrambled(BatchNorm(5)).to(dtype), torch.nn.BatchNorm2d(5).to(dtype)
    theirs.load_state_dict(ours.state_dict(), strict=False)
    x = X.to(dtype).clone().requires_grad_()
    for training in True, False:
        outcomes = []
        for norm, y in (ours, ours.train(training)(x).flatten(0, 1)), (theirs, theirs.train(training)(x.flatten(0, 1))):
            grads = torch.autograd.grad(y.sin().sum(), [x, norm.weight, norm.bias])
            outcomes.append((y, grads, norm.running_mean, norm.running_var))
        torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("window", [1, 2, 3, 4])
def test_tsbn_is_batch_norm_over_each_causal_window(window):
    norm, x = scrambled(TSBN(5, 4, window=window, placement="input", momentum=1.0)).double(), X.clone().requires_grad_()
    windows = [x[max(0, t + 1 - window) : t + 1] for t in range(4)]
    rows = zip(windows, norm.weight, norm.bias, strict=True)
    expected = torch.stack([standardised(w) * per_channel(gamma) + per_channel(beta) for w, gamma, beta in rows])
    actual = norm(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (actual, expected)))
    torch.testing.assert_close(norm.running_var, torch.stack([w.var((0, 1, 3, 4)) for w in windows]))


def test_the_norms_that_tsbn_is_compared_with():
    pooled = functional.batch_norm(X.flatten(0, 1), None, None, training=True).view_as(X)
    torch.testing.assert_close(TdBN(5, threshold=0.5, alpha=3).double()(X), 1.5 * pooled)
    tebn = TEBN(5, 4).double()
    tebn.gain.data = torch.arange(4.0).double()
    torch.testing.assert_close(tebn(X), pooled * torch.arange(4.0).view(4, 1, 1, 1, 1))
    torch.testing.assert_close(BNTT(5, 4).double()(X), torch.stack([standardised(step[None]) for step in X]))
    assert [name for name, _ in BNTT(5, 4).named_parameters()] == ["weight"]


@pytest.mark.parametrize(("make", "window"), [(lambda: TSBN(5, 4), 2), (lambda: MPBN(5), 1)])
def test_a_norm_on_the_potential_changes_only_the_comparison(make, window):
    potential, history, expected = 0, [], []
    for current in X:
        history.append((potential + current) / 2)
        expected.append((standardised(torch.stack(history[-window:])) >= 1).double())
        potential = history[-1] * (1 - expected[-1])
    assert torch.equal(Unit(torch.nn.Identity(), make(), LIF()).double()(X), torch.stack(expected))


@pytest.mark.parametrize("make", [BNTT, TEBN, TSBN])
def test_fewer_steps_use_the_first_rows_and_more_are_refused(make):
    norm = scrambled(make(5, 4)).double().eval()
    assert torch.equal(norm(X[:2]), norm(X)[:2])
    with pytest.raises(ds.InputError, match="time_steps=8"):
        norm(torch.cat([X, X]))


def test_tet_loss_by_hand():
    steps = torch.tensor([[[0.0, 0.0]], [[0.0, torch.tensor(3.0).log()]]])
    entropy = (torch.tensor(2.0).log() + torch.tensor(4 / 3).log()) / 2
    distance = (3 + (torch.tensor(3.0).log() - 1) ** 2) / 4
    torch.testing.assert_close(ds.training.tet_loss(steps, torch.tensor([1]), 0.25), 0.75 * entropy + 0.25 * distance)


@pytest.mark.parametrize(
    ("parts", "cure"),
    [
        ((torch.nn.Identity(), ds.nn.BatchNorm(3), ds.nn.LIF), r"give LIF\("),
        ((torch.nn.Conv2d(3, 3, 1), ds.nn.BatchNorm(3)), "use ds.nn.Conv2d"),
        ((torch.nn.Identity(), torch.nn.BatchNorm2d(3)), "use ds.nn.BatchNorm"),
    ],
)
def test_a_unit_names_the_cure_for_a_wrong_part(parts, cure):
    with pytest.raises(ds.InputError, match=cure):
        ds.nn.Unit(*parts)
