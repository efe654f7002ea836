"""What Jupyter shows."""

from html.parser import HTMLParser

import numpy as np
import pytest

import cukern
from cukern.testing.data import random_floats, random_quantized
from tests.support import put_quantized

HOSTILE = "<img src=x onerror=alert(1)>&amp;$x$\u202e\x1b"
SHOWN = "<img src=x onerror=alert(1)>&amp;$x$\\u202e\\x1b"
TAGS = {"div", "p", "strong", "code", "pre", "details", "summary"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


class Page(HTMLParser):
    """The text of an object's HTML, which must be well formed and have only harmless tags."""

    def __init__(self, shown):
        super().__init__()
        self.text, self.rows, self._open = "", [], []
        self.feed(shown._repr_html_())
        assert not self._open

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS
        assert all(name == "style" for name, _ in attributes)
        self._open.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        assert "$" not in data or self._open[-1] in ("code", "pre"), "it would be typeset"
        self.text += data
        if "tr" in self._open:
            self.rows[-1][-1] += data


def test_a_quantized_array(xp, device):
    page = Page(put_quantized(xp, random_quantized((512, 1024), "nf4", nested=True)))
    facts = "nf4 nested · (512, 1024) bfloat16 · blocks of 64 · 271.6 kB · 4.14 bits a weight"
    assert page.text.startswith(f"QuantizedArray {facts} · on {device}")
    assert page.rows[1] == ["codes", "uint8", "262,144", "262.1 kB"]
    assert "a scale a row · 0 B · on cpu" in Page(random_quantized((0, 8), "int8")).text


def test_a_checkpoint_groups_its_layers_and_escapes_its_names(tmp_path):
    tensors = {f"layers.{n}.fc1.weight": random_quantized((8, 64), "fp4") for n in range(12)}
    tensors |= {"layers.3.bias": random_floats((8,)), HOSTILE: random_floats((2,))}
    path = tmp_path / "<b>$a$.safetensors"
    cukern.save_checkpoint(path, tensors)
    page = Page(cukern.load_checkpoint(path))
    assert page.text.startswith("Checkpoint <b>$a$.safetensors · for cpu")
    assert page.rows[-3:] == [
        [SHOWN, "bfloat16", "(2,)", "", "4 B", "16.00", "1"],
        ["layers.*.fc1.weight", "fp4", "(8, 64)", "64", "352 B", "5.50", "12"],
        ["layers.3.bias", "bfloat16", "(8,)", "", "16 B", "16.00", "1"],
    ]


def test_a_huge_checkpoint_is_cut_short(tmp_path):
    cukern.save_checkpoint(tmp_path, {f"t{n}" + "x" * 9000: np.ones(1) for n in range(500)})
    page = Page(cukern.load_checkpoint(tmp_path))
    assert page.rows[-1] == ["and 300 more"]
    assert len(page.text) < 50_000


def test_a_kernel_needs_no_compiler():
    source = f"template <class T>\n__global__ void k(const T* x, T* y, int n) {{}}  // {HOSTILE}"
    parameters = {"x": "const T*", "y": "T*", HOSTILE: "int"}
    variants = {"T": ["float32", "bfloat16"]}
    page = Page(cukern.Kernel(source, "k", parameters, variants=variants, strided="x"))
    assert page.text.startswith("Kernel k · 2 variants")
    assert page.rows[1:] == [
        ["x", "const T*", "input, strided"],
        ["y", "T*", "output"],
        [SHOWN, "int", "scalar"],
        ["T", "float, bf16", "template"],
    ]
    assert page.text.endswith(source.replace(HOSTILE, SHOWN))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_bundle(project, damaged):
    project.write("k.cu")
    bundle = project.build(ptx="compute_75").bundle
    manifest = project.out / "manifest.json"
    text = manifest.read_text().replace('"k":', '"<script>$k$":').replace("NVRTC", "<i>")
    manifest.write_text(text.replace('"file": "', '"file": "<b>') if damaged else text)
    page = Page(bundle)
    if damaged:
        assert "Build the bundle again" in page.text
    else:
        assert page.text.startswith("Bundle out · <i>")
        assert page.rows[1][:3] == ["<script>$k$", "compute_75, sm_80", "1"]
