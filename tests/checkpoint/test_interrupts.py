"""A load or a save that is interrupted anywhere leaves things whole, and nothing hangs."""

import os
import shutil
import threading

import pytest

from cukern import load_checkpoint, save_checkpoint
from cukern.checkpoint import pinned, readers, save
from cukern.testing.data import random_floats, random_quantized
from tests.support import assert_same_array
from tests.support.interrupts import at_every_place

ONE_FILE, SHARDS = 10**9, 1


def tensors(seed):
    return {name: random_floats((8,), seed=seed + i) for i, name in enumerate("ab")}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("old_size", [None, ONE_FILE, SHARDS])
@pytest.mark.parametrize("new_size", [ONE_FILE, SHARDS])
def test_a_save_leaves_all_of_the_old_or_all_of_the_new(tmp_path, monkeypatch, old_size, new_size):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("secrets.token_hex", lambda count: "00" * count)
    model = tmp_path / "model"

    def write(seed, size):
        config = {"config.json": b'{"seed": %d}' % seed}
        save.write(model / "model.safetensors", tensors(seed).items(), size, {}, config)

    def state():
        assert {path.name for path in tmp_path.iterdir()} <= {"model"}
        return contents(model) if model.exists() else None

    if old_size:
        write(0, old_size)
    old = state()
    write(5, new_size)
    new, outcomes = state(), []

    def restore():
        shutil.rmtree(model)
        for name, content in (old or {}).items():
            model.mkdir(exist_ok=True)
            (model / name).write_bytes(content)

    restore()
    for interrupt in at_every_place(lambda: write(5, new_size), "line"):
        found = state()
        assert found in (old, new), interrupt
        outcomes.append(found == new)
        if found == new:
            restore()
    assert set(outcomes) == {False, True}


def test_a_load(tmp_path, monkeypatch, xp, device):
    monkeypatch.setattr(pinned, "PIECE_BYTES", 200)
    saved = {f"{n}.weight": random_quantized((8, 64), "nf4", seed=n) for n in range(3)}
    save_checkpoint(tmp_path, saved)
    for _ in at_every_place(lambda: load_checkpoint(tmp_path, device=device), "line"):
        pass
    loaded = load_checkpoint(tmp_path, device=device)
    for _ in at_every_place(lambda: dict(loaded), "line"):
        for name in ("1.weight", "2.weight", "0.weight"):
            assert_same_array(loaded[name], saved[name])
    in_thread = threading.Thread(target=dict, args=[loaded], daemon=True)
    in_thread.start()
    in_thread.join(30)
    assert not in_thread.is_alive()


def test_reads_go_on_and_report_their_errors():
    done = []

    def read():
        readers.Read(lambda: done.append(1)).wait()

    for _ in at_every_place(read):
        before = len(done)
        read()
        assert len(done) > before
    with pytest.raises(ZeroDivisionError):
        readers.Read(lambda: 1 / 0).wait()
