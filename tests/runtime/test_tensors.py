"""What the plain ops ask of PyTorch, as far as that needs no GPU."""

import pytest

from cukern.runtime import tensors

torch = pytest.importorskip("torch")


def test_a_call_knows_when_it_is_under_the_compiler():
    function = torch.compile(lambda x: x + tensors.under_compiler(), backend="eager")
    assert function(torch.zeros(())) == 1
    assert not tensors.under_compiler()


def test_with_the_functions_of_pytorch_2_4(monkeypatch):
    def increment_version(tensor):
        tensor.add_(0)

    monkeypatch.delattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback")
    monkeypatch.setattr(torch.autograd.graph, "increment_version", increment_version)
    assert not tensors.under_compiler()
    tensors.record_writes(written := [torch.ones(2), torch.ones(2)])
    assert [each._version for each in written] == [1, 1]
