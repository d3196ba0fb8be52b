"""The right-hand sides of the paper's Theorems 1 and 2, for a budget of gradients."""

import math

import jax
import jax.numpy as jnp

from benchmarks.oracles import Oracle
from ctagd_optax.variance_reduction.algorithm_1 import phase_lengths


def theorem_1(oracle: Oracle, budget: int) -> float:
    """Equations 6 to 8."""
    n, b = phase_lengths(budget)
    smoothness, sigma, gap = oracle.smoothness, oracle.sigma, float(oracle.loss(oracle.start()))
    if oracle.kind == "noiseless":
        return (gap + smoothness / 2) / math.sqrt(n)
    c_g = gap + 2 + 2.5 * smoothness + (4 + 2 * math.sqrt(2)) * sigma
    bound = c_g * n ** (-1 / 4)
    if oracle.kind == "average-smooth":
        c_v = c_g + smoothness / 2 + 2 * sigma + 2 * math.sqrt(2 * (sigma**2 + smoothness**2))
        bound = min(bound, c_v * n ** (-1 / 3))
    return bound + 2 * sigma / math.sqrt(b)


def theorem_2(oracle: Oracle, budget: int) -> float:
    """Equations 16 to 19. Round 1 takes two gradients and every later one five."""
    rounds = (budget + 3) // 5
    n = 2 ** (rounds.bit_length() - 2)
    smoothness, sigma = oracle.smoothness, oracle.sigma
    gap, gradient = jax.value_and_grad(oracle.loss)(oracle.start())
    c_a = 4 * float(gap) + 2 * float(jnp.sum(gradient**2)) + 8 * smoothness**2 + 2 * sigma**2
    m_n = 4 + 4 * sigma * math.sqrt(n) + 2 * c_a + 16 * smoothness**2
    bound = math.sqrt(m_n * (c_a + 4 * smoothness * math.log(m_n)) / n)
    if oracle.kind != "standard-smooth":
        k = 6 * smoothness**2 + 2 * sigma**2
        top = float(gap) + 2 * smoothness + 2 * math.sqrt(k) * (1 + math.log(n))
        bound = min(bound, top / n ** (1 / 3))
    return bound + 2 * sigma / math.sqrt(n)
