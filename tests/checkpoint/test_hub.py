"""Hub names in the commands, against a stand-in for the Hub's two functions."""

import shutil
import sys

import pytest

from cukern.checkpoint.hub import local_path
from cukern.cli import main
from cukern.errors import CheckpointError
from tests.support import FIXTURES

hub = pytest.importorskip("huggingface_hub")

SPLITS = ["Q8/m-00001-of-00002.gguf", "Q8/m-00002-of-00002.gguf"]
REPOSITORIES = {
    "own/model": [
        "config.json",
        "consolidated.safetensors",
        "model.safetensors",
        "original/model.safetensors",
        "pytorch_model.bin",
        "x.gguf",
    ],
    "own/pipeline": [
        "model_index.json",
        "unet/config.json",
        "unet/model.safetensors",
        "vae/model.safetensors",
    ],
    "own/one": ["README.md", *SPLITS],
    "own/many": ["Q4.gguf", *SPLITS],
    "own/pickled": ["pytorch_model.bin"],
}


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    files = []

    def snapshot_download(name, **patterns):
        if name not in REPOSITORIES:
            raise FileNotFoundError("404:\nno such repository")
        for file in hub.utils.filter_repo_objects(REPOSITORIES[name], **patterns):
            files.append(file)
            (path := tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("{}")
            if file.endswith(".safetensors"):
                shutil.copy(FIXTURES / "bitsandbytes_layers.safetensors", path)
        return str(tmp_path / "cache")

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "list_repo_files", REPOSITORIES.get)
    monkeypatch.chdir(tmp_path)
    return files


@pytest.mark.parametrize(
    ("name", "result", "files"),
    [
        ("own/model", "", ["config.json", "model.safetensors"]),
        ("own/model/x.gguf", "x.gguf", ["x.gguf"]),
        ("own/model/model.safetensors", "model.safetensors", ["config.json", "model.safetensors"]),
        ("own/pipeline/unet", "unet", ["unet/config.json", "unet/model.safetensors"]),
        ("own/one", SPLITS[0], ["README.md", *SPLITS]),
        (f"own/many/{SPLITS[1]}", SPLITS[1], SPLITS),
    ],
)
def test_only_the_named_model_is_downloaded(tmp_path, downloaded, name, result, files):
    assert (local_path(name), downloaded) == (str(tmp_path / "cache" / result), files)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own/many", r"name one .*\['Q4.gguf', 'Q8/m-00001-of-00002.gguf'\]"),
        ("own/pipeline", r"name one .*\['unet', 'vae'\]"),
        ("own/pickled", "no safetensors or GGUF"),
        ("own/many/Q5.gguf", "no safetensors or GGUF"),
        ("own/absent", r"no such file or folder, nor on the Hub \(404: no such"),
    ],
)
def test_what_cannot_be_chosen_is_not_downloaded(downloaded, name, message):
    with pytest.raises(CheckpointError, match=f"^{name}: .*{message}"):
        local_path(name)
    assert all(file.endswith(".json") for file in downloaded)


def test_a_path_comes_first(tmp_path, downloaded):
    (tmp_path / "own" / "model").mkdir(parents=True)
    (tmp_path / "own" / "x.safetensors.index.json").touch()
    for name in (
        "own/model",
        "own/x.safetensors",
        "absent",
        "./own/one",
        "/own/one",
        "own/one/../x",
    ):
        assert local_path(name) == name
    assert not downloaded


def test_the_commands_take_a_name(downloaded, capsys):
    assert main(["inspect", "own/model"]) == 0
    assert "experts.weight" in capsys.readouterr().out
    assert main(["convert", "own/model", "new", "--to", "bfloat16", "--device", "cpu"]) == 0


def test_without_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(
        CheckpointError, match=r"^own/model: no such file .*pip install '\.\[hub\]'"
    ):
        local_path("own/model")
