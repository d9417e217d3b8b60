"""Kernel launches, memory traffic and memory use of OvSGTR's programs, as XLA compiles them for a GPU.

Nothing is executed. With no GPU it compiles for an H100, which needs only JAX's CUDA plugin.
"""

import argparse
import re
from collections import Counter

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from benchmarks.hlo import list_kernels
from benchmarks.programs import trace_prediction, trace_training_step
from ovsgg_jax.export.runtime.compiler_options import GPU_OPTIONS
from ovsgg_jax.methods.ovsgtr.model_sizes import MODEL_SIZES
from ovsgg_jax.models.ovsgtr import OvSGTR, parse_compute_dtype
from ovsgg_jax.ops.platforms import traced_for
from ovsgg_jax.training.sharding import MESH_AXES

_PROGRAMS = {"prediction": trace_prediction, "step": trace_training_step}
# A kernel belongs to the first component whose pattern occurs in its name scope (the HLO op_name).
_COMPONENTS = {
    "Image-text fusion": "/fusion/",
    "Swin": "/swin/",
    "Decoder": "/decoder/",
    "Encoder, deformable attention": "/ImageLayer/attention/",
    "Encoder, other": "/encoder/",
    "Other": "",
}
# XLA's GpuTargetConfigProto for the 80 GB SXM card.
_H100_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_cost", description=__doc__)
    parser.add_argument(
        "program",
        choices=_PROGRAMS,
        help="prediction on one image, or a training step on 4 images with distillation",
    )
    parser.add_argument(
        "--size", choices=("swint", "swinb"), default="swint", help="backbone (default: %(default)s)"
    )
    parser.add_argument(
        "--image", type=int, nargs=2, default=(600, 1000), metavar=("H", "W"), help="default: 600 1000"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="bfloat16", help="default: %(default)s"
    )
    parser.add_argument("--no-recompute", action="store_true", help="disable gradient checkpointing")
    return parser.parse_args()


def main() -> None:
    """Compiles the program that the command line names, and prints its cost by component."""
    arguments = _parse_arguments()
    has_gpu = jax.default_backend() == "gpu"
    if has_gpu:
        device = jax.devices()[0]
    else:
        device = topologies.get_topology_desc(
            "", "cuda", target_config=_H100_TARGET_CONFIG, topology="1x1x1"
        ).devices[0]
    recompute = arguments.program == "step" and not arguments.no_recompute
    model = OvSGTR(MODEL_SIZES[arguments.size], parse_compute_dtype(arguments.dtype), recompute)
    # `traced_for` makes each operation use its implementation for the given platform.
    with traced_for("gpu", ["cudnn"] if has_gpu else []):  # JAX lowers cuDNN attention only with a GPU.
        traced = _PROGRAMS[arguments.program](
            model, tuple(arguments.image), Mesh(np.array([[device]]), MESH_AXES)
        )
    print(f"{device.device_kind}, {'with' if has_gpu else 'without'} cuDNN attention\n")
    _print_cost(traced.lower().compile(GPU_OPTIONS))


def _print_cost(compiled: jax.stages.Compiled) -> None:
    launch_counts: Counter[str] = Counter()
    byte_counts: Counter[str] = Counter()
    for kernel in list_kernels(compiled.as_text() or ""):
        component = next(name for name, pattern in _COMPONENTS.items() if re.search(pattern, kernel.scope))
        for name in (component, "Total"):
            launch_counts[name] += kernel.launch_count
            byte_counts[name] += kernel.byte_count
    print("| Component | Memory traffic (GB) | Kernels |\n|---|---|---|")
    for name in (*_COMPONENTS, "Total"):
        print(f"| {name} | {byte_counts[name] / 1e9:.1f} | {launch_counts[name]:,} |")
    if memory := compiled.memory_analysis():
        argument_gib, temporary_gib = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
        print(f"\nArguments: {argument_gib:.2f} GiB. Temporaries: {temporary_gib:.2f} GiB.")


if __name__ == "__main__":
    main()
