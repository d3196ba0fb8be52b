"""Compiles an update for an H100 with no GPU present, and counts what its kernels do.

Kernels, bytes, flops and memory are facts about XLA's program. Seconds are a roofline model: a
launch, and then the longer of a kernel's bytes and its flops at what the card sustains.
"""

import functools
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.cost.interfaces import plain_step
from benchmarks.cost.trees import Shapes

LAUNCH, BRANCH, EXCHANGE = 3e-6, 30e-6, 15e-6  # Seconds.
MEMORY, LINK = 3.0e12, 3.7e11  # Bytes a second.
BFLOAT16, TF32, FLOAT32 = 6e14, 3e14, 5e13  # Flops a second.
CARD = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 8 } dnn_version_info { major: 9 minor: 7 }
gpu_device_info { cuda_compute_capability { major: 9 } clock_rate_ghz: 1.98 core_count: 132
fpus_per_core: 128 device_memory_size: 84929347584 memory_bandwidth: 3352320000000
l2_cache_size: 52428800 threads_per_warp: 32 threads_per_core_limit: 2048
threads_per_block_limit: 1024 shared_memory_per_core: 233472 shared_memory_per_block: 49152
shared_memory_per_block_optin: 232448 registers_per_block_limit: 65536
registers_per_core_limit: 65536 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
block_dim_limit_z: 65535 }"""
NO_KERNEL = r"parameter|constant|.*tuple.*|bitcast|.*-id|after-all|opt-barrier|.*-done"


class Instruction(NamedTuple):
    arrays: list[tuple[int, list[int]]]  # The bytes of an entry, and the shape.
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(size * math.prod(shape) for size, shape in self.arrays)


class Work(NamedTuple):
    seconds: float
    kernels: float = 1
    moved: float = 0
    flops: float = 0
    sent: float = 0


type Program = dict[str, list[Instruction]]


def parse(text: str) -> Program:
    program: Program = {}
    for name, body in re.findall(r"^(ENTRY|%\S+) .*\{\n((?:  .*\n)+)", text, re.M):
        named: dict[str, Instruction] = {}
        lines = re.findall(
            r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.sub(r"/\*.*?\*/", "", body)
        )
        for label, kind, opcode, operands, attributes in lines:
            arrays = [
                (int(bits or 8) // 8, [int(n) for n in shape.split(",") if n])
                for bits, shape in re.findall(r"(\d*)\[([\d,]*)\]", kind)
            ]
            inputs = [named[each] for each in re.findall(r"%[^\s,]+", operands)]
            named[label] = Instruction(arrays, opcode, inputs, attributes)
        program[name] = list(named.values())
    return program


def _fused_bytes(body: list[Instruction]) -> int:
    """What a fusion touches: of an input that it slices or patches in place, only that part."""

    def read(source: Instruction) -> int:
        total = 0
        for user in (each for each in body if any(x is source for x in each.operands)):
            if user.opcode == "bitcast":
                total += read(user)
            elif user.opcode in ("slice", "dynamic-slice"):
                total += user.bytes
            elif user.opcode != "dynamic-update-slice" or user.operands[0] is not source:
                return source.bytes
        return min(total, source.bytes)

    kept = sum(x.bytes - x.operands[1].bytes for x in body if x.opcode == "dynamic-update-slice")
    return sum(read(x) for x in body if x.opcode == "parameter") + max(body[-1].bytes - kept, 0)


def _product(call: Instruction, read: int) -> Work:
    (size, result), (input_size, left) = call.arrays[0], call.operands[0].arrays[0]
    axes = re.findall(r'"lhs_contracting_dimensions":\["(\d+)"', call.attributes)
    flops = 2 * math.prod(result) * math.prod(left[int(axis)] for axis in axes)
    peak = BFLOAT16 if input_size < 4 else FLOAT32 if "HIGHEST" in call.attributes else TF32
    moved = read + size * math.prod(result)
    return Work(LAUNCH + max(moved / MEMORY, flops / peak), 1, moved, flops)


def work(program: Program, name: str, shares: Sequence[float]) -> Iterator[np.ndarray]:
    """`shares` says, by depth, on what share of its visits a branch is taken; else on none."""
    for each in program[name]:
        callees = re.findall(r"%[^\s,}]+", each.attributes)
        callees, read = [x for x in callees if x in program], sum(x.bytes for x in each.operands)
        trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
        if trips or each.opcode in ("call", "async-start"):
            yield from (int(*trips or [1]) * x for c in callees for x in work(program, c, shares))
        elif each.opcode in ("conditional", "while"):
            yield np.array(Work(BRANCH))
            if shares:
                yield from (shares[0] * x for c in callees for x in work(program, c, shares[1:]))
        elif re.fullmatch(NO_KERNEL, each.opcode):
            continue
        elif re.match(r"all-|reduce-scatter|collective-|ragged-", each.opcode):
            sent = max(read, each.bytes - read)
            yield np.array(Work(EXCHANGE + sent / LINK, sent=sent))
        elif "__cublas" in each.attributes:
            yield np.array(_product(each, read))
        else:
            moved = (
                _fused_bytes(program[callees[0]]) if each.opcode == "fusion" else read + each.bytes
            )
            yield np.array(Work(LAUNCH + moved / MEMORY, moved=moved))


def modelled(tx: Any, shapes: Shapes, devices: int, shares: Sequence[float]) -> dict[str, float]:
    """Per device, with each large array split along its first axis that the devices divide."""
    jax.devices()  # Loads the CUDA plugin.
    cards = topologies.get_topology_desc(
        platform="cuda", target_config=CARD, topology=f"1x1x{devices}"
    )
    mesh = Mesh(np.array(cards.devices), "data")

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        axes = [i for i, n in enumerate(leaf.shape) if n % devices == 0 and leaf.size > 2**16]
        spec = PartitionSpec(*[None] * axes[0], "data") if axes and devices > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    params = {name: placed(jax.ShapeDtypeStruct(x, np.float32)) for name, x in shapes.items()}
    carry = params, jax.tree.map(placed, jax.eval_shape(tx.init, params))
    same = jax.tree.map(lambda leaf: leaf.sharding, carry)
    started = time.process_time()
    step = jax.jit(functools.partial(plain_step, tx), donate_argnums=0, out_shardings=same)
    # With no card to tune Triton's products on, they go to cuBLAS.
    compiled: Any = step.lower(carry, params).compile({"xla_gpu_enable_triton_gemm": False})
    seconds, memory = time.process_time() - started, compiled.memory_analysis()
    total = Work(*np.sum(list(work(parse(compiled.as_text()), "ENTRY", shares)), 0))
    copy = 4 * sum(map(math.prod, shapes.values())) / devices
    return {
        "Model's ms": 1e3 * total.seconds,
        "Kernels": total.kernels,
        "Passes": total.moved / copy,
        "Tflop": total.flops / 1e12,
        "State": memory.argument_size_in_bytes / copy - 2,
        "Scratch": memory.temp_size_in_bytes / copy,
        "Sent": total.sent / copy,
        "Compiling, s": seconds,
    }
