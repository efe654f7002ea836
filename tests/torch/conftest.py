import pytest


@pytest.fixture(autouse=True)
def no_compiled_code():
    pytest.importorskip("torch").compiler.reset()
