"""Short masked pre-training on CIFAR-10, with spike counts or binary neurons, and sparse or ordinary convolution."""

from common import arguments, heading, row, spread, train

VARIANTS = {
    "SFA, sparse": {},
    "SFA, ordinary": {"task_options": {"gate": "none"}},
    "Binary LIF, sparse": {"time_steps": 4, "model_options": {"neuron": "lif"}},
}

options = arguments(__doc__, "cifar10", seeds=2)
heading("", "Effective rank", "Loss on hidden patches", "Top-1 after fine-tuning, %")
for label, variant in VARIANTS.items():
    found = []
    for seed in range(options.seeds):
        shared = {"data": options.cifar10, "seed": seed}
        pretrained = train("pretrain_cifar10", epochs=options.scale, **shared, **variant)
        tuned = train("finetune_cifar10", init=pretrained.folder, epochs=4 * options.scale, **shared)
        found.append((pretrained.scores["rank"], pretrained.scores["loss"], 100 * tuned.scores["top1"]))
    row(label, *map(spread, zip(*found, strict=True), (".1f", ".3f", ".1f")))
