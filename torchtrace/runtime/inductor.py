"""Builds graphs with Inductor, ahead of time, and keeps the results on disk."""

import hashlib
import logging
import os
import platform
import random
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock

from torchtrace.errors import warn_once
from torchtrace.runtime import standing
from torchtrace.runtime.rewrites import PREFERS_ONEDNN
from torchtrace.runtime.tracing import Graph, blank_like

log = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {
    # Many tiny kernels make up a step, so the code between them matters.
    "aot_inductor.compile_wrapper_opt_level": "O2",
    "aot_inductor.enable_line_tables": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # It would undo the rewrites.
    "pattern_matcher": False,
}
# A step whose buffers fit keeps them on the stack, and so saves a third of its time. Linux gives 8 MB.
_STACK_BYTES = 2 << 20 if platform.system() == "Linux" else 100 << 10
_LINE_BYTES = 64
_RECOMPUTE = {
    "realize_reads_threshold": 30,
    "realize_opcount_threshold": 200,
    "realize_acc_reads_threshold": 30,
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchtrace"
    return Path(os.environ.get("TORCHTRACE_CACHE") or default)


def load_or_build(graph: Graph, *, recompute: bool, stands: bool) -> Any:
    """The compiled graph: a function of its inputs, or if it ``stands`` a ``StandingCode``.

    Processes that ask for the same one at once share one build.
    """
    options = _OPTIONS | (_RECOMPUTE if recompute else {}) | (standing.OPTIONS if stands else {})
    name = _fingerprint(graph, options)
    device = next((t.device.index for t in graph.inputs if not t.is_cpu), -1)
    with ExitStack() as stack:
        package = _cached(name)
        if package is None:
            with suppress(OSError):  # the cache only saves time, so it may be full or read-only
                cache_folder().mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(cache_folder() / f"{name}.lock"))
            package = _cached(name)
        if package is None:
            package = Path(stack.enter_context(tempfile.TemporaryDirectory()), "step.pt2")
            _build(graph, options, package, stands)
            _keep(package, name)
        # aoti_load_package would import all of Inductor, and add argument handling to every call.
        loader = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, device)
    # Until it has freed a block this large, glibc maps a step's large buffers afresh in every call.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    return standing.StandingCode(loader, graph.inputs) if stands else loader.run


def _cached(name: str) -> Path | None:
    """A package is named for its contents too, since loading a damaged one can crash the process."""
    with suppress(OSError):
        for package in cache_folder().glob(f"{name}-*.pt2"):
            if package.stem == f"{name}-{_digest(package.read_bytes())}":
                return package
            package.unlink()
    return None


def _keep(package: Path, name: str) -> None:
    data, unfinished = package.read_bytes(), cache_folder() / f"{name}.partial"
    try:
        unfinished.write_bytes(data)
        unfinished.replace(cache_folder() / f"{name}-{_digest(data)}.pt2")
    except OSError as error:
        warn_once(f"The compiled step could not be kept in {cache_folder()}", error)
        with suppress(OSError):
            unfinished.unlink()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _fingerprint(graph: Graph, options: dict[str, Any]) -> str:
    """A digest of all that the machine code depends on. The graph stands for every line of Python."""
    gpus = {t.device for t in graph.inputs if t.is_cuda}
    facts = (
        graph.module.code,
        [(t.shape, t.stride(), t.dtype, t.device) for t in graph.inputs],
        (options, _STACK_BYTES, _LINE_BYTES),
        (torch.__version__, torch.version.git_version, torch.get_num_threads()),
        (
            torch.get_default_dtype(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        ),
        torch.are_deterministic_algorithms_enabled(),
        (platform.system(), platform.machine(), platform.libc_ver(), torch.cpu.get_capabilities()),
        sorted(torch.cuda.get_device_name(gpu) for gpu in gpus),
        sorted((name, value) for name, value in os.environ.items() if _affects_code(name)),
    )
    return _digest(repr(facts).encode())


def _affects_code(variable: str) -> bool:
    is_setting = variable.startswith(("TORCHINDUCTOR_", "AOT_INDUCTOR_", "ATEN_"))
    return is_setting and variable != "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def _on_the_stack() -> Iterator[None]:
    """Makes room there, and starts each buffer on a cache line, so that no vector straddles two."""
    from torch._inductor.codegen import cpp_wrapper_cpu_array_ref as wrapping

    allocate = wrapping.CppWrapperCpuArrayRef.make_allocation

    def aligned(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> str:
        rest, lines = allocate(wrapper, name, *args, **kwargs), wrapper.wrapper_call._lines
        if name in wrapper.stack_allocated_buffers:
            lines[-1] = f"alignas({_LINE_BYTES}) {lines[-1]}"
        return rest

    with (
        patch.object(wrapping, "MAX_STACK_ALLOCATION_SIZE", _STACK_BYTES),
        patch.object(wrapping.CppWrapperCpuArrayRef, "make_allocation", aligned),
    ):
        yield


@contextmanager
def _with_any_weights() -> Iterator[None]:
    """Inductor would give oneDNN's product only constant weights, and would copy a transposed one."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lowered(*args: Any) -> Any:
        with patch.object(mkldnn_ir.LinearUnary, "require_contiguous", ir.ExternKernel.require_stride1):
            return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*args))

    ours = {torch.ops.mkldnn._linear_pointwise.default: lowered} if PREFERS_ONEDNN else {}
    with patch.dict(lowering.user_lowerings, ours):
        yield


def _build(graph: Graph, options: dict[str, Any], package: Path, stands: bool) -> None:
    compiler = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    if shutil.which(compiler) is None:
        raise RuntimeError(f"there is no C++ compiler ({compiler} is not on the PATH)")
    from torch._inductor import aoti_compile_and_package
    from torch._inductor.codegen import cpp

    log.info("Compiling a step. Later runs load it from %s.", cache_folder())
    # Separate storage: the inputs may be disjoint views of one buffer, which export cannot tell.
    examples = [blank_like(tensor) for tensor in graph.inputs if not (stands and standing.is_held(tensor))]
    gpus = {tensor.device.index for tensor in graph.inputs if tensor.is_cuda}
    draws = random.getstate()  # Inductor's temporary names come from the user's generator
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(gpus),
            warnings.catch_warnings(action="ignore"),
            _with_any_weights(),
        ):
            program = torch.export.export(standing.Holder(graph) if stands else graph.module, tuple(examples))
            build = partial(aoti_compile_and_package, program, package_path=str(package))
            try:
                with _on_the_stack():
                    build(inductor_configs=options | {"aot_inductor.allow_stack_allocation": True})
            except Exception:
                # Stack allocation fails on dropout, and fusing outer loops on some writes to large weights.
                with patch.object(cpp.CppScheduling, "can_fuse_vertical_outer_loop", return_value=False):
                    build(inductor_configs=dict(options))
    finally:
        random.setstate(draws)
