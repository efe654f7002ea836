"""The notebooks run, and are stored with the outputs of a whole run on a GPU."""

import json
import re

import pytest

from tests.support import ROOT, with_the_checkout

FOLDER = ROOT / "notebooks"
every_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem
)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def printed(cell):
    """Without the progress bars that slow cells show on standard error."""
    return "".join("".join(out["text"]) for out in cell["outputs"] if out.get("name") == "stdout")


@every_notebook
def test_the_stored_outputs(path):
    cells = code_cells(json.loads(path.read_bytes()))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert printed(cells[0]).startswith("NVIDIA ")
    assert not any(
        each["output_type"] == "error" or each.get("name") == "stderr" for each in outputs
    )
    assert {"image/png", "text/html"} <= {kind for each in outputs for kind in each.get("data", ())}
    texts = [each.get("text") or each["data"].get("text/plain", "") for each in outputs]
    assert not re.search(r"needs a GPU|['\s]/\w+/", "".join(map("".join, texts))), "skip, or path"


@every_notebook
def test_it_runs(path, device):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook, stored = (nbformat.read(path, as_version=4) for _ in range(2))
    env = with_the_checkout() | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=FOLDER, env=env)

    for cell, kept in zip(code_cells(notebook)[1:], code_cells(stored)[1:], strict=True):
        if "needs_gpu(" in cell.source:
            assert ("needs a GPU" in printed(cell)) == (device == "cpu")
        else:  # the emulator has no streams or graphs to check
            emulated = printed(cell).replace("    device='emulator',\n", "")
            assert emulated.replace("repeat>", "repeat, stream, graph>") == printed(kept)
