"""The same small E-SpikeFormer with spike counts (1 × 4) and with binary neurons (4 × 1), on a fifth of CIFAR-10."""

from common import arguments, band, heading, images, panels, row, save, spread, train

import deepspike as ds

NEURONS = {"SFA 1 × 4": {}, "LIF 4 × 1": {"time_steps": 4, "model_options": {"neuron": "lif"}}}

options = arguments(__doc__, "cifar10")
settings = {"data": options.cifar10, "model": "espikeformer_tiny", "train_share": 0.2, "epochs": 5 * options.scale}
figure, (axes,) = panels(("Sub-step", "Neurons that fire, %"))
heading("", "Seconds an epoch", "Top-1, %", "Energy, µJ")
for label, neurons in NEURONS.items():
    runs = [train("cifar10_espikeformer", seed=seed, **settings, **neurons) for seed in range(options.seeds)]
    models = [ds.load(run.folder) for run in runs]
    x, _ = images(options.cifar10, "test", ds.data.Preprocessing.from_dict(models[0].preprocessing), 256)
    costs = [ds.profile(model, x) for model in models]
    seconds = [min(float(epoch["seconds"]) for epoch in run.history) for run in runs]  # the least disturbed
    top1, energy = (100 * run.scores["top1"] for run in runs), (1e3 * cost.energy_mj for cost in costs)
    row(label, spread(seconds), spread(top1), spread(energy))
    band(axes, range(1, 5), [[100 * rate for rate in cost.sub_step_rates] for cost in costs], label, marker="o")
axes.set(xticks=range(1, 5), ylim=0)
save(figure, options.out / "claim_sub_steps.png")
