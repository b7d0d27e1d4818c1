import errno
from pathlib import Path

import pytest
import torch

from torchtrace import CompiledStep
from torchtrace.runtime import inductor

pytestmark = pytest.mark.xdist_group("cache")


def triple():
    return CompiledStep(lambda x: 3 * x)(torch.ones(2)).tolist()


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """One real build, beside a GPU that cannot be used, and after torch's newer way to ask for tf32."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHTRACE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "get_rng_state", lambda *_: pytest.fail("a GPU was touched"))
        before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
        try:
            assert triple() == [3, 3]
        finally:
            torch.backends.cuda.matmul.fp32_precision = before
    return next(folder.glob("*.pt2")).read_bytes()


@pytest.fixture
def builds(package, monkeypatch, tmp_path):
    made = []
    monkeypatch.setenv("TORCHTRACE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        inductor, "_build", lambda graph, options, path, stands: made.append(path.write_bytes(package))
    )
    return made


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:9000], lambda data: data[:9000] + bytes(9000) + data[18000:]],
)
def test_a_damaged_package_is_built_again(damage, builds, tmp_path):
    assert triple() == triple() == [3, 3]
    (file,) = tmp_path.glob("*.pt2")
    file.write_bytes(damage(file.read_bytes()))
    assert triple() == triple() == [3, 3]
    assert len(builds) == 2


def test_a_full_cache_stops_nothing(builds, tmp_path, monkeypatch, caplog):
    write = Path.write_bytes

    def write_on_a_full_disk(path, data):
        if path.parent != tmp_path:
            return write(path, data)
        write(path, data[:99])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_on_a_full_disk)
    assert triple() == [3, 3]
    assert "No space left" in caplog.text
    assert [file for file in tmp_path.iterdir() if file.suffix != ".lock"] == []


def test_a_cache_that_cannot_be_made_stops_nothing(builds, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHTRACE_CACHE", str(tmp_path / "file" / "cache"))
    assert triple() == [3, 3]
