"""The Python examples in the manual run."""

import re

import pytest

from tests.support import FIXTURES, ROOT

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.gpu
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").symlink_to(FIXTURES / "bitsandbytes_layers.safetensors")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        for library in re.findall(r"import .*\b(torch|jax|dask)\b", example):
            pytest.importorskip(library)
        exec(example, {"__name__": "__main__"})
