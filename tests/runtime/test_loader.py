"""Loading many variants at once."""

from cukern.errors import CompileError
from cukern.runtime import loader


def test_a_variant_that_fails_does_not_stop_the_others(monkeypatch):
    def load(variant, device):
        if variant == "bad":
            raise CompileError("refused")
        return variant, device

    monkeypatch.setattr(loader, "load", load)
    monkeypatch.setattr(loader, "enter", lambda device: None)
    loaded = dict(loader.load_all(["a", "bad", "b"], 3))
    assert isinstance(loaded.pop("bad").exception(), CompileError)
    assert {name: each.result() for name, each in loaded.items()} == {"a": ("a", 3), "b": ("b", 3)}
