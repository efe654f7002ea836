"""The Python examples in the manual run."""

import re

import pytest

from tests.support import FIXTURES, ROOT

PAGES = [
    ROOT / "README.md",
    *(
        ROOT / "docs" / f"{name}.md"
        for name in ("ops", "formats", "checkpoints", "kernels", "bundles")
    ),
]


@pytest.mark.gpu
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").symlink_to(FIXTURES / "bitsandbytes_layers.safetensors")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
