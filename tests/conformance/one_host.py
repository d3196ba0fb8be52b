"""One of two processes that train with params sharded between them: `address folder rank`."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

if __name__ == "__main__":
    address, folder, rank = sys.argv[1:]
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

    import ctagd_optax as co
    from tests.conformance.methods import METHODS, loop, optimizer, start, step_function

    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))
    first = {
        k: jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, P("x") if x.ndim else P()), np.asarray(x).__getitem__
        )
        for k, x in start().items()
    }
    with jax.set_mesh(mesh):
        for name in METHODS:
            tx = optimizer(name)
            params, state = loop(jax.jit(step_function(tx)), first, jax.jit(tx.init)(first))
            trees = params, jax.jit(co.eval_params)(state, params)
            np.save(f"{folder}/{name}-{rank}.npy", [x["w"].addressable_data(0) for x in trees])
