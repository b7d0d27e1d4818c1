"""Builds graphs with Inductor, ahead of time, and keeps the results on disk."""

import hashlib
import logging
import os
import platform
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from torchtrace.compile.tracing import Graph, blank_like

log = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {
    # Many tiny kernels make up a step, so the code between them matters.
    "aot_inductor.compile_wrapper_opt_level": "O2",
    "aot_inductor.allow_stack_allocation": True,
    "aot_inductor.enable_line_tables": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # It would undo the rewrites.
    "pattern_matcher": False,
}
_RECOMPUTE = {
    "realize_reads_threshold": 30,
    "realize_opcount_threshold": 200,
    "realize_acc_reads_threshold": 30,
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchtrace"
    return Path(os.environ.get("TORCHTRACE_CACHE") or default)


def load_or_build(graph: Graph, *, recompute: bool) -> Callable[[list[Tensor]], list[Tensor]]:
    """Return the compiled graph. Processes that ask for the same one at once share one build."""
    options = _OPTIONS | _RECOMPUTE if recompute else _OPTIONS
    package = cache_folder() / f"{_fingerprint(graph, options)}.pt2"
    if not package.exists():
        compiler = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(
            platform.system(), "g++"
        )
        if shutil.which(compiler) is None:
            raise RuntimeError(f"there is no C++ compiler ({compiler} is not on the PATH)")
        package.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(package.with_suffix(".lock")):
            if not package.exists():
                _build(graph, options, package)
    device = next((t.device.index for t in graph.inputs if not t.is_cpu), -1)
    # aoti_load_package would import all of Inductor, and add argument handling to every call.
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, device).run


def _fingerprint(graph: Graph, options: dict[str, Any]) -> str:
    """A digest of all that the machine code depends on. The graph stands for every line of Python."""
    gpus = {t.device for t in graph.inputs if t.is_cuda}
    facts = (
        graph.module.code,
        [(t.shape, t.stride(), t.dtype, t.device) for t in graph.inputs],
        options,
        (torch.__version__, torch.version.git_version, torch.get_num_threads()),
        (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        torch.are_deterministic_algorithms_enabled(),
        (platform.system(), platform.machine(), platform.libc_ver(), torch.cpu.get_capabilities()),
        sorted(torch.cuda.get_device_name(gpu) for gpu in gpus),
        sorted((name, value) for name, value in os.environ.items() if _affects_code(name)),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _affects_code(variable: str) -> bool:
    is_setting = variable.startswith(("TORCHINDUCTOR_", "AOT_INDUCTOR_", "ATEN_"))
    return is_setting and variable != "TORCHINDUCTOR_CACHE_DIR"


def _build(graph: Graph, options: dict[str, Any], package: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    log.info("Compiling a step. Later runs load it from %s.", package.parent)
    # Separate storage: the inputs may be disjoint views of one buffer, which export cannot tell.
    examples = [blank_like(tensor) for tensor in graph.inputs]
    partial = package.with_suffix(".partial.pt2")
    with torch.no_grad(), torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(graph.module, tuple(examples))
        aoti_compile_and_package(program, package_path=str(partial), inductor_configs=dict(options))
    partial.replace(package)
