import copy

import pytest
import torch
from spiking_transformers import plain_model
from twins import scrambled

import deepspike as ds

PARAMETERS = {
    "sew_resnet18": 11_689_512,
    "sew_resnet34": 21_797_672,
    "sew_resnet50": 25_557_032,
    "sew_resnet101": 44_549_160,
    "sew_resnet152": 60_192_808,
    "spiking_resnet152": 60_192_808,
    "sew_7b": 130_426,
    "sew_wide_7b": 1_192_218,
    "espikeformer_83m": 82_502_952,
    "espikeformer_173m": 170_971_714,
    "rtformer_8_768": 58_897_864,  # the paper has 58.86M
    "rtformer_8_512": 26_465_576,
    "rtformer_8_384": 15_049_432,
    "rtformer_4_384": 7_479_802,
    "rtformer_2_512": 6_862_154,
    "rtformer_2_256": 1_889_162,
}
SMALL = "sew_tiny", "espikeformer_tiny", "rtformer_small"


def parameter_count(name, **arguments):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in ds.create_model(name, **arguments).parameters())


def firing_rates(model, x):
    rates = []
    hook = lambda _, __, spikes: rates.append(spikes.mean().item())  # noqa: E731
    handles = [layer.register_forward_hook(hook) for layer in model.modules() if isinstance(layer, ds.nn.Neuron)]
    model(x)
    for handle in handles:
        handle.remove()
    return rates


def test_parameter_counts():
    assert {name: parameter_count(name) for name in PARAMETERS} == PARAMETERS
    assert parameter_count("rtformer_8_768", core="per_step") == 58_929_544
    assert parameter_count("rtformer_8_768", attention="ssa") == 58_897_864


@pytest.mark.parametrize("name", SMALL)
class TestEveryFamily:
    def test_an_image_equals_its_repeated_frames(self, name):
        model, x = ds.create_model(name, time_steps=3).double(), torch.randn(4, 3, 16, 16).double()
        outcomes = []
        for given in x, x[:, None].repeat(1, 3, 1, 1, 1):
            twin = copy.deepcopy(model)
            logits = twin(given)
            outcomes.append((logits, torch.autograd.grad(logits.sum(), list(twin.parameters())), list(twin.buffers())))
        torch.testing.assert_close(*outcomes)

    def test_calls_agree_and_copies_share_nothing(self, name):
        model, x = ds.create_model(name), torch.randn(4, 3, 16, 16)
        model(x)
        before = model.eval()(x)
        twin = copy.deepcopy(model).train()
        twin(x).sum().backward()
        torch.optim.SGD(twin.parameters(), 1.0).step()
        assert torch.equal(model(x), before)
        assert not torch.equal(twin.eval()(x), before)

    @pytest.mark.parametrize("use_reference", [False, True])
    def test_a_nan_pixel_reaches_that_samples_logits(self, name, use_reference):
        x = torch.randn(3, 3, 16, 16)
        x[1, 0, 5, 5] = torch.nan
        with ds.reference(use_reference):
            assert ds.create_model(name).eval()(x).isnan().any(1).tolist() == [False, True, False]

    def test_checkpointing_changes_only_what_is_kept(self, name):
        model, x, outcomes, kept = ds.create_model(name), torch.randn(4, 3, 16, 16), [], []
        for recompute in False, True:
            twin, saved = copy.deepcopy(model), {}
            ds.nn.checkpoint_activations(twin, recompute)
            with torch.autograd.graph.saved_tensors_hooks(lambda t, s=saved: s.setdefault(id(t), t), lambda t: t):
                loss = twin(x).square().sum()
            outcomes.append((torch.autograd.grad(loss, list(twin.parameters())), list(twin.buffers())))
            kept.append(sum({t.data_ptr(): t.nbytes for t in saved.values()}.values()))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
        assert kept[1] < kept[0]

    def test_it_trains_under_autocast(self, name):
        model = ds.create_model(name)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(torch.randn(4, 3, 16, 16))
        logits.float().square().sum().backward()
        assert logits.dtype == torch.bfloat16
        assert all(p.grad.isfinite().all() and p.grad.dtype == torch.float32 for p in model.parameters())

    def test_fx_traces_it_with_our_layers_as_leaves(self, name):
        class Tracer(torch.fx.Tracer):
            def is_leaf_module(self, module, path):
                ours = type(module).__module__.startswith("deepspike.nn") and not isinstance(module, ds.nn.Unit)
                return ours or super().is_leaf_module(module, path)

        model, x = ds.create_model(name).double(), torch.randn(4, 3, 16, 16).double()
        torch.testing.assert_close(torch.fx.GraphModule(model, Tracer().trace(model))(x), model(x))


@pytest.mark.parametrize(
    ("name", "join"), [("sew_resnet18", j) for j in ("add", "and", "iand")] + [("spiking_resnet18", "add")]
)
def test_zero_init_makes_a_block_the_identity(name, join):
    block, spikes = ds.create_model(name, join=join, zero_init=True).body.stage1[0], torch.rand(4, 2, 64, 5, 5).round()
    assert torch.equal(block(spikes), spikes)


def test_zero_init_under_and_suits_a_leaky_neuron():
    model = ds.create_model("sew_7b", join="and", zero_init=True, neuron={"kind": "plif", "tau": 3.0})
    spikes = torch.rand(4, 2, 32, 5, 5).round()
    assert torch.equal(model.body[1](spikes), spikes)


@pytest.mark.parametrize("norm", ["tdbn", "bntt", "tebn", "mpbn", "tsbn", {"kind": "tsbn", "placement": "input"}])
@pytest.mark.parametrize(("name", "arguments"), [("sew_tiny", {"block": "spiking"}), ("rtformer_small", {"width": 64})])
def test_every_norm_fits_both_families(name, arguments, norm):
    model = ds.create_model(name, norm=norm, **arguments)
    kind = norm if isinstance(norm, str) else norm["kind"]
    assert kind in {type(layer).__name__.lower() for layer in model.modules()}
    model(torch.randn(4, 3, 32, 32)).square().sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.ndim == 4)


def test_the_pyramid_has_its_true_strides_and_widths():
    model = ds.create_model("espikeformer_5m")
    assert model.pyramid_levels == [(2, 16), (4, 32), (8, 64), (16, 128), (16, 192)]
    shapes = [tuple(level.shape) for level in model.pyramid(torch.randn(2, 3, 64, 96))]
    assert shapes == [(1, 2, width, 64 // stride, 96 // stride) for stride, width in model.pyramid_levels]


def test_frames_matter_in_order_only_with_carry():
    frames = torch.rand(2, 3, 2, 32, 32).double()
    for carry in 0.0, 0.5:
        model = ds.create_model("espikeformer_dvs", widths=(8, 8, 16, 16), carry=carry).double()
        assert torch.allclose(model(frames), model(frames.flip(1))) == (carry == 0)


def test_espikeformer_with_lif_neurons_is_binary():
    model, outputs = ds.create_model("espikeformer_tiny", neuron="lif", time_steps=4), []
    for layer in model.modules():
        if isinstance(layer, ds.nn.Neuron):
            layer.register_forward_hook(lambda _, __, spikes: outputs.append(spikes.flatten()))
    model(torch.randn(2, 3, 16, 16))
    assert torch.cat(outputs).unique().tolist() == [0, 1]


def test_drop_path_drops_samples_one_by_one():
    unit = ds.nn.Unit(torch.nn.Identity(), torch.nn.Identity(), None, "current", drop_path=0.5)
    ones = torch.ones(2, 200, 3, 1, 1)
    per_sample = unit(ones, ones).movedim(1, 0).flatten(1)
    assert (per_sample == per_sample[:, :1]).all()
    assert per_sample.unique().tolist() == [1, 3]
    assert unit.eval()(ones, ones).unique().tolist() == [2]


@pytest.mark.parametrize("side", [1, 9])
def test_attention_is_the_same_in_either_bracketing(side):
    q, k, v = torch.randint(0, 5, (3, 1, 2, 16, side, side)).float()
    heads = [x.reshape(2, 2, 8, -1) for x in (q, k, v)]
    assert torch.equal(
        ds.nn.AttentionProduct(2, 0.5)(q, k, v), torch.einsum("bhdn,bhdm,bhem->bhen", *heads).reshape(v.shape) / 2
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("espikeformer_5m", {"widths": (8, 8, 16, 16)}), ("rtformer_4_384", {"width": 32, "depth": 2})],
)
def test_the_benchmarks_baselines_are_the_same_networks(name, arguments):
    ours, plain = scrambled(ds.create_model(name, **arguments)).double(), plain_model(name, **arguments).double()
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        theirs.data.copy_(mine)
    x, outcomes = torch.randn(3, 3, 32, 32).double(), []
    for model in ours, plain:
        logits = model(x)
        outcomes.append((logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))))
    torch.testing.assert_close(*outcomes)
    assert outcomes[0][1][0].any()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"attention": "ssa"},
        {"core": "per_step"},
        {"norm": "mpbn"},
        {"norm": {"kind": "tsbn", "placement": "input"}},
    ],
)
def test_reparameterised_rtformer_equals_its_evaluation_form(arguments):
    model, x = (
        scrambled(ds.create_model("rtformer_small", width=64, time_steps=4, **arguments)).double(),
        torch.randn(8, 3, 32, 32).double(),
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    with ds.nn.norms.norm_momentum(model, 0.9):
        for _ in range(3):
            torch.nn.functional.cross_entropy(model(x), torch.arange(8)).backward()
            optimiser.step()
    model.body.stages[0].norm.weight.data[..., 0] = 0
    assert min(firing_rates(model.eval(), x)) > 0.005
    lean = ds.nn.reparameterise(model.train())
    assert model.training
    assert not any(
        isinstance(layer, ds.nn.RepConv) or (isinstance(layer, ds.nn.Norm) and layer.on_potential)
        for layer in lean.modules()
    )
    torch.testing.assert_close(lean(x), model.eval()(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: ds.create_model("sew_resnet19"), "Did you mean 'sew_resnet1"),
        (lambda: ds.create_model("sew_tiny", timesteps=2), "Did you mean 'time_steps'"),
        (lambda: ds.create_model("sew_tiny", time_steps=0), "time_steps must be"),
        (lambda: ds.create_model("spiking_resnet18", join="and"), "Only SEW blocks"),
        (lambda: ds.create_model("sew_tiny", neuron=ds.nn.LIF()), "of its own"),
        (lambda: ds.create_model("sew_tiny", neuron="sfa", norm="mpbn"), "IF, LIF or PLIF"),
        (lambda: ds.create_model("espikeformer_5m", widths=(8, 8, 12, 16)), "multiples of 8"),
        (lambda: ds.create_model("sew_tiny")(torch.zeros(2, 1, 8, 8)), "in_channels=1"),
        (lambda: ds.create_model("sew_tiny")(torch.zeros(3, 8, 8)), r"\[B, C, H, W\]"),
        (lambda: ds.create_model("sew_tiny")(torch.zeros(2, 3, 8, 8, dtype=torch.uint8)), r"\.float\(\)"),
        (lambda: ds.create_model("rtformer_small")(torch.zeros(2, 5, 3, 8, 8)), "time_steps=5"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(ds.InputError, match=message):
        act()
