import errno
import io
import os
import stat
import threading

import pytest
import torch

from autotune.remedies.checkpoints import AsyncSaver, CheckpointFailed, save_compressed


def state():
    weights = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    return {
        "bias": torch.arange(5.0),
        "weights": weights,
        "view": weights[3:9].t(),
        "half": weights.bfloat16(),
        "empty": torch.empty(0),
        "log": [1, 2],
    }


def assert_is_state(loaded):
    torch.testing.assert_close(loaded, state(), rtol=0, atol=0, check_stride=True)
    assert loaded["view"].data_ptr() == loaded["weights"][3].data_ptr()


@pytest.fixture
def gate(monkeypatch):
    """Storage that finishes no write until this is set."""
    opened, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: opened.wait() and fsync(file))
    yield opened
    opened.set()


@pytest.mark.parametrize("compress", [False, True])
def test_the_earlier_file_stays_until_the_snapshot_is_whole(tmp_path, gate, compress):
    path, link = tmp_path / "last.pt", tmp_path / "link.pt"
    torch.save("earlier", path)
    path.chmod(0o640)
    link.symlink_to(path)
    saved, saver = state(), AsyncSaver(compress=compress)
    saver.save(saved, link)
    saved["weights"].zero_()
    saved["bias"].zero_()
    saved["log"].append(3)
    assert saver.busy
    assert torch.load(path) == "earlier"
    gate.set()
    saver.wait()
    assert_is_state(torch.load(path))
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "link.pt"]


def test_the_bytes_are_those_of_torch_save(tmp_path):
    torch.save(state(), plain := io.BytesIO())
    with AsyncSaver() as saver:
        saver.save(state(), tmp_path / "é.pt")
    assert (tmp_path / "é.pt").read_bytes() == plain.getvalue()


def test_a_checkpoint_beyond_the_memory_limit_is_written_at_once(tmp_path):
    saver = AsyncSaver(memory_limit=10_000)
    saver.save(state(), tmp_path / "last.pt")
    assert not saver.busy
    assert_is_state(torch.load(tmp_path / "last.pt", mmap=True))


def test_a_failed_write_is_raised_once_and_spares_the_earlier_file(tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    torch.save("earlier", path := tmp_path / "last.pt")
    saver = AsyncSaver()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointFailed, match=r"last\.pt.*No space"), saver:
            saver.save(state(), path)
    saver.wait()
    with pytest.raises(TypeError, match="pickle"):
        saver.save([state(), threading.Lock()], path)
    with pytest.raises(RuntimeError, match="does not exist"):
        saver.save(state(), tmp_path / "missing/last.pt")
    assert os.listdir(tmp_path) == ["last.pt"]
    assert torch.load(path) == "earlier"


def test_what_a_rename_would_break_is_written_in_place(tmp_path):
    saver, path = AsyncSaver(), tmp_path / "last.pt"
    with path.open("w+b") as held:
        saver.save(state(), path)
        assert_is_state(torch.load(held))
    os.link(path, tmp_path / "other.pt")
    saver.save("later", path)
    assert torch.load(tmp_path / "other.pt") == "later"


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.94), (torch.bfloat16, 0.81)])
def test_a_compressed_file_is_smaller_and_refuses_to_be_mapped(tmp_path, dtype, most):
    saved = [torch.randn(size).to(dtype) for size in (7, 100_000, 200_000, 7)]
    save_compressed(saved, path := tmp_path / "small.pt")
    assert path.stat().st_size < most * sum(each.nbytes for each in saved)
    torch.testing.assert_close(torch.load(path), saved, rtol=0, atol=0)
    with pytest.raises(RuntimeError):
        torch.load(path, mmap=True)


def test_a_file_that_could_be_mapped_wrongly_is_not_deflated(tmp_path):
    saved = [torch.randn(200) for _ in range(30)]
    with open(tmp_path / "small.pt", "wb") as file:
        save_compressed(saved, file)
    mapped = torch.load(tmp_path / "small.pt", mmap=True)
    torch.testing.assert_close(mapped, saved, rtol=0, atol=0)
    assert {each.data_ptr() % 64 for each in mapped} == {0}


@pytest.mark.gpu
def test_a_snapshot_of_device_tensors_comes_back_on_the_device(tmp_path):
    weights = torch.ones(1 << 20, device="cuda")
    with AsyncSaver() as saver:
        saver.save(weights.mul_(2), tmp_path / "last.pt")
        weights.zero_()
    assert torch.equal(torch.load(tmp_path / "last.pt"), torch.full_like(weights, 2))
