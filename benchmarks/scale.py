"""State size, collective traffic and matmul FLOPs of the OvD+R training step, compiled for simulated devices.

OvD+R is OvSGTR's setting with novel objects and novel predicates.
"""

import argparse
import math
import re
from collections import Counter
from typing import Any

import jax

from benchmarks.flops import count_matmul_flops
from benchmarks.programs import IMAGES_PER_DEVICE, trace_prediction, trace_training_step
from ovsgg_jax.methods.ovsgtr.model_sizes import MODEL_SIZES
from ovsgg_jax.models.ovsgtr import OvSGTR, parse_compute_dtype
from ovsgg_jax.ops.platforms import traced_for
from ovsgg_jax.training.sharding import make_mesh

_IMAGE_SIZE = (800, 1336)
_PRINTED_MATMUL_COUNT = 5
_COLLECTIVE_PATTERN = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def main() -> None:
    """Prints the report that the command-line options select."""
    arguments = _parse_arguments()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    model = OvSGTR(MODEL_SIZES[arguments.size], parse_compute_dtype(arguments.dtype), arguments.recompute)
    mesh = make_mesh(arguments.fsdp)

    def trace_step(platform: str) -> jax.stages.Traced:
        # `traced_for` makes each operation use its implementation for the given platform.
        with traced_for(platform):
            return trace_training_step(model, _IMAGE_SIZE, mesh)

    if arguments.lower_for:
        for platform in arguments.lower_for:
            lowered = trace_step("tpu" if platform == "tpu" else "gpu").lower(lowering_platforms=(platform,))
            print(f"{platform}:", *sorted(set(re.findall(r"custom_call @([\w.]+)", lowered.as_text()))))
    elif arguments.count_flops:
        with traced_for("gpu"):
            _print_matmul_flops("prediction", trace_prediction(model, _IMAGE_SIZE, mesh).jaxpr, image_count=1)
        _print_matmul_flops("training", trace_step("gpu").jaxpr, IMAGES_PER_DEVICE)
    else:
        compiled = trace_step("gpu").lower().compile()
        memory: Any = compiled.memory_analysis()
        print(f"state and batch: {memory.argument_size_in_bytes / 2**20:.0f} MiB per device")
        for opcode, byte_count in _count_collective_bytes(compiled.as_text() or "").items():
            print(f"{opcode}: results of {byte_count / 2**20:.1f} MiB")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument(
        "--size", choices=("swint", "swinb"), default="swint", help="backbone (default: %(default)s)"
    )
    parser.add_argument("--devices", type=int, default=8, help="devices in the mesh (default: %(default)s)")
    parser.add_argument("--fsdp", type=int, default=1, help="size of the FSDP axis (default: %(default)s)")
    parser.add_argument("--dtype", default="float32", help="float32 or bfloat16 (default: %(default)s)")
    parser.add_argument("--recompute", action="store_true", help="enable gradient checkpointing")
    parser.add_argument(
        "--lower-for", nargs="+", metavar="PLATFORM", help="print the custom calls of the step on tpu or cuda"
    )
    parser.add_argument(
        "--products",
        dest="count_flops",
        action="store_true",
        help="print the matmul FLOPs of prediction and the step by dtype",
    )
    return parser.parse_args()


def _print_matmul_flops(title: str, jaxpr: Any, image_count: int) -> None:
    flop_counts = count_matmul_flops(jaxpr)
    total = flop_counts.total()
    float32_counts = Counter({key: count for key, count in flop_counts.items() if "float32" in key})
    bfloat16_fraction = 1 - float32_counts.total() / total
    print(f"{title}: {total / image_count / 1e9:.0f} GFLOP per image, {bfloat16_fraction:.1%} in bfloat16.")
    print("Largest float32 matmuls:")
    for signature, count in float32_counts.most_common(_PRINTED_MATMUL_COUNT):
        print(f"{count / total:7.2%}  {signature}")


def _count_collective_bytes(hlo_text: str) -> Counter[str]:
    """Returns the size of the results by opcode. Every exchanged array has 4-byte elements."""
    byte_counts: Counter[str] = Counter()
    for result_shapes, opcode in _COLLECTIVE_PATTERN.findall(hlo_text):
        for shape in re.findall(r"\[([\d,]*)\]", result_shapes):
            byte_counts[opcode] += 4 * math.prod(int(size) for size in shape.split(",") if size)
    return byte_counts


if __name__ == "__main__":
    main()
