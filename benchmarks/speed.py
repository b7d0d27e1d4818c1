"""Times torchtrace beside its peers, in turn and on one core: python -m benchmarks.speed [PART ...]"""

import os
import sys
import warnings

import psutil
import torch


def main() -> None:
    # JAX has no setting for its thread count, and reads the affinity when it is imported.
    if hasattr(psutil.Process, "cpu_affinity"):
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[-1:])
    os.environ["JAX_PLATFORMS"] = "cpu"
    warnings.simplefilter("ignore", FutureWarning)  # from gymnax
    torch.set_num_threads(1)
    from benchmarks import batches, features, library, optimizers, studies, training

    parts = {
        "training": training.main,
        "compiling": training.compiling,
        "jax": studies.beside_jax,
        "studies": studies.studies,
        "minatar": studies.replay_on_minatar,
        "features": features.main,
        "around": features.around_a_run,
        "optimizers": optimizers.main,
        "streams": optimizers.streams,
        "returns": library.lambda_returns,
        "buffers": library.buffers,
        "batches": batches.batches,
        "start": library.start_up,
    }
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
