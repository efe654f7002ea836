"""The rules of the code's layout, in docs/development.md."""

import ast
import re

from cukern.quantized.formats import OWN
from cukern.toolchain.options import CUDA_SRC
from tests.support import ROOT

LAYERS = [
    *("cli", "torch", "dask", "testing", "checkpoint", "ops", "reference", "runtime", "emulator"),
    *("toolchain", "quantized"),
]
PACKAGE = ROOT / "cukern"
MODULES = {
    path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")
}


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_down():
    for path, tree in MODULES.items():
        if path.parts[0].startswith("__"):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cukern"):
                for name in node.module.split(".")[1:2] or [each.name for each in node.names]:
                    assert depth(name) >= depth(path.parts[0].removesuffix(".py")), (path, name)


def test_nothing_compares_the_name_of_a_format():
    names = {format.name for format in OWN}
    for path, tree in MODULES.items():
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.Compare | ast.Match)):
            constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            assert not constants & names, (path, node.lineno)


def test_all_inline_ptx_is_in_one_folder():
    files = [path for path in CUDA_SRC.rglob("*.cu*") if re.search(r"\basm\b", path.read_text())]
    assert set(files) == set((CUDA_SRC / "ptx").iterdir())
