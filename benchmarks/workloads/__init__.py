"""What is trained. To add a workload, add a function that makes one to `WORKLOADS`."""

from collections.abc import Callable
from functools import partial

from benchmarks.harness.workload import Workload
from benchmarks.models import CNN, MLP, Transformer
from benchmarks.workloads import drop_in, encoder, networks, small
from benchmarks.workloads.networks import gpt, on_images, on_shakespeare
from benchmarks.workloads.ppo import ppo

type Makers = dict[str, Callable[[], Workload]]

SCALED: Makers = {
    f"width {width}, {steps} steps": partial(on_shakespeare, Transformer(65, 2, width), steps, 1e-2)
    for width, steps in ((24, 400), (48, 400), (96, 400))
}
GPTS: Makers = {  # These need an accelerator.
    "GPT": gpt,
    "GPT, half the batch": partial(gpt, batch=32),
    "gpt2-small": partial(gpt, 768, steps=200, batch=16, layers=12, context=1024),
}
DROP_IN: Makers = {
    "PPO": ppo,
    "GAN": drop_in.gan,
    "PINN, Poisson's equation": drop_in.pinn,
    "flow matching": drop_in.flow_matching,
    "recurrent network": drop_in.recurrent,
    "ratings": drop_in.factorization,
    "rare positives": drop_in.rare_positives,
    "little data": drop_in.little_data,
}
WORKLOADS: Makers = {
    "logistic": networks.logistic,
    "least squares": networks.least_squares,
    "MLP": partial(on_images, MLP((128, 64)), 4e-3),
    "CNN": partial(on_images, CNN(), 1e-2),
    "autoencoder": networks.autoencoder,
    "transformer": partial(on_shakespeare, Transformer(65), 1600, 1e-2),
    "larger transformer": partial(on_shakespeare, Transformer(65, 2, 96, 3, 4), 800, 1e-2),
    **SCALED,
    **GPTS,
    **DROP_IN,
    **{f"MiniLM, {mode}": partial(encoder.workload, mode) for mode in encoder.RATES},
    **small.PROBLEMS,
    **small.FOR_ABLATIONS,
}
