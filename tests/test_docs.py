"""The manual's Python examples run as they stand, and its links and signatures are true."""

import inspect
import re

import pytest

import cukern
from tests.support import ROOT

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EITHER = "import numpy as xp"
NEEDS_GPU = re.compile(r"^import .*\b(cupy|torch|jax)\b|testing\.check\(", re.MULTILINE)


def examples():
    for page, text in PAGES.items():
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL)):
            name = f"{page.stem}-{number}"
            if not NEEDS_GPU.search(re.sub("  #.*", "", code)):
                yield pytest.param(code, id=name)
            on_gpu = code.replace(EITHER, "import cupy as xp")
            if NEEDS_GPU.search(on_gpu):
                yield pytest.param(on_gpu, id=f"{name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_in_an_empty_folder(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for library in re.findall(r"import .*\b(torch|jax|dask)\b", code):
        pytest.importorskip(library)
    exec(code, {"__name__": "__main__"})


def test_the_links_and_the_paths():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert anchor in {"", *anchors}, (page.name, file, anchor)
        for path in re.findall(r"[` ]((?:cukern|cuda_src|tests)/[\w/.]*)(?=[` ])", text):
            assert (ROOT / path).exists(), (page.name, path)


def test_the_reference_lists_the_whole_api():
    text = PAGES[ROOT / "docs" / "api.md"]
    for name in (*cukern.__all__, *cukern.testing.__all__):
        assert re.search(rf"`(cukern\.)?{name}[`(]", text), name
    for name, listed in re.findall(r"\[`(\w+)\(([^`]*)\)`", text):
        names = re.findall(r"(?:^|, )(\w+)", listed)
        actual = [n for n in inspect.signature(getattr(cukern, name)).parameters if n != "stream"]
        assert names == (actual[: len(names)] if listed.endswith("...") else actual), name
