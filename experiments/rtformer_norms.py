"""A narrow RTFormer with each norm, on still digits and on event recordings of digits; and its lean form."""

from common import arguments, heading, row, spread, train

import deepspike as ds

SMALL = {"width": 64, "stage_widths": [16, 32, 32]}


def scores(norm: str, recipe: str, seed: int, **settings: object) -> tuple[float, float]:
    """Top-1 in percent, and how many points re-parameterising changes it."""
    settings |= {"model": "rtformer_quick", "model_options": SMALL | {"norm": norm}, "time_steps": 4, "seed": seed}
    run = train(recipe, vector_rate=0.2, batch_size=32, epochs=8 * options.scale, **settings)
    model, task, _, batches = ds.training.open_evaluation(run.folder, str(settings["data"]))
    lean = task.evaluate(ds.nn.reparameterise(model), batches.epoch(0))
    return 100 * run.scores["top1"], 100 * abs(lean["top1"] - run.scores["top1"])


options = arguments(__doc__, "nmnist")
heading("Top-1, %", "Digits", "N-MNIST", "Largest change by re-parameterising")
for norm in "tsbn", "tdbn", "bntt", "tebn", "mpbn":
    still = [scores(norm, "digits", seed, data="digits") for seed in range(options.seeds)]
    events = [
        scores(norm, "nmnist", seed, data=options.nmnist, image_size=17, shift=1) for seed in range(options.seeds)
    ]
    row(
        norm,
        *(spread(top1 for top1, _ in found) for found in (still, events)),
        f"{max(x for _, x in still + events):.1f}",
    )
