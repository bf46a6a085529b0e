"""Under torchrun: one optimiser step with synchronised norms, and one evaluation. Each rank saves what it got."""

import sys

import torch
from accelerate import Accelerator

import deepspike as ds
from deepspike.recipes import Recipe
from deepspike.training.learner import Learner

CASES = {
    "kernels": ({"neuron": "plif"}, torch.float32, 1),
    "kernels, norm on the potential": ({"norm": "tsbn", "neuron": "lif"}, torch.float32, 1),
    "reference": ({}, torch.float64, 1),
    "accumulated": ({}, torch.float32, 2),
}


def gradients(case, accelerator):
    """The gradients of the eight-image batch, and the running statistics after it."""
    arguments, dtype, passes = CASES[case]
    torch.manual_seed(0)
    model = ds.create_model("sew_tiny", time_steps=2, **arguments).to(dtype)
    images, labels, found = torch.randn(8, 3, 6, 6, dtype=dtype), torch.arange(8), []
    recipe = Recipe(sync_norms=True, accumulate=passes, precision="float32", checkpoint_activations=passes > 1)
    learner, mine = (
        Learner(model, recipe, accelerator),
        slice(accelerator.process_index, None, accelerator.num_processes),
    )
    learner.optimiser.register_step_pre_hook(lambda *_: found.append([p.grad.clone() for p in model.parameters()]))
    learner.step(images[mine], labels[mine], 0.0, 0)
    return found[0], list(model.buffers())


def scores(samples, accelerator):
    torch.manual_seed(0)
    model, digits = ds.create_model("sew_tiny", in_channels=1), ds.data.open_dataset("digits").splits["test"]
    shard = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    batches = ds.data.Batches(digits.subset(range(samples)), ds.data.Preprocessing(8, 1, (0.3,), (0.1,)), 5, **shard)
    return ds.training.evaluate(model, batches.epoch(0))


def outcomes():
    accelerator = Accelerator(cpu=True)
    return {case: gradients(case, accelerator) for case in CASES} | {n: scores(n, accelerator) for n in (1, 21)}


if __name__ == "__main__":
    found = outcomes()
    torch.save(found, f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
    ds.training.leave_ranks()
