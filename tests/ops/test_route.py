import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import assert_close
from cukern.testing.layouts import LAYOUTS
from cukern.values import FLOAT32, FLOATS, INT32
from tests.ops.test_top_k import hard_rows
from tests.support import assert_same_array, get, put

# Fast math rounds the argument of an exponential, whose size is below 88, and flushes subnormals.
BOUND = {"ulps": 200, "atol": 2e-38}
every_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])


@pytest.mark.parametrize(
    ("scoring", "normalize", "expected"),
    [
        ("softmax", True, [3 / 7, 3 / 7, 1 / 7]),
        ("softmax", False, [3 / 8, 3 / 8, 1 / 8]),
        ("sigmoid", True, [3 / 8, 3 / 8, 2 / 8]),
        ("sigmoid", False, [3 / 4, 3 / 4, 1 / 2]),
    ],
)
def test_a_token_worked_by_hand(xp, scoring, normalize, expected):
    logits = put(xp, np.array([0, np.log(3), -np.inf, -0.0, np.log(3)], FLOAT32))
    weights, experts = cukern.route(logits, 3, scoring=scoring, normalize=normalize)
    assert_same_array(experts, np.array([1, 4, 0], INT32))
    assert_close(weights, np.array(expected, FLOAT32), **BOUND)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    shapes = st.tuples(st.lists(st.integers(0, 5), max_size=2), st.integers(1, 1024))
    arguments = {
        "logits": testing.arrays(
            shapes.map(lambda each: (*each[0], each[1])),
            values=["normal", "integers"],
            layouts=LAYOUTS,
        ),
        "k": lambda logits: st.integers(1, min(logits.shape[-1], 40)),
        "scoring": st.sampled_from(["softmax", "sigmoid"]),
        "normalize": st.booleans(),
    }
    check(cukern.route, reference.route, arguments, **BOUND)


@pytest.mark.against_reference
@every_scoring
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("experts", [1, 32, 33, 128, 129, 384, 385, 1024])
def test_ties_masks_and_nan(xp, scoring, dtype, experts):
    logits = np.concatenate([hard_rows(experts, dtype), np.full((1, experts), -np.inf, dtype)])
    for k, normalize in [(min(8, experts), True), (min(8, experts), False), (experts, True)]:
        options = {"scoring": scoring, "normalize": normalize}
        actual = cukern.route(put(xp, logits), k, **options)
        expected = reference.route(logits, k, **options)
        assert_same_array(actual[1], expected[1])
        assert_close(actual[0], expected[0], **BOUND)


@every_scoring
@pytest.mark.parametrize("shift", [-300, 300])
def test_logits_whose_scores_round_to_the_same_value_keep_their_order(xp, scoring, shift):
    logits = np.array([0, 2, 1, 3], FLOAT32) + shift
    weights, experts = map(get, cukern.route(put(xp, logits), 2, scoring=scoring))
    assert experts.tolist() == [3, 1]
    first = 0.5 if scoring == "sigmoid" and shift > 0 else np.e / (np.e + 1)
    assert_close(weights, np.array([first, 1 - first], FLOAT32), **BOUND)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.ones(1025, FLOAT32)}, ValueError, "logits: .*1024 experts"),
        ({"logits": np.ones((), FLOAT32)}, ValueError, "logits: .*last axis"),
        ({"logits": np.ones(4, INT32)}, TypeError, "logits: .*bfloat16"),
        ({"k": 5}, ValueError, "k: .*the 4 experts"),
        ({"k": 0}, ValueError, "k: "),
        ({"k": 1.0}, TypeError, "k: "),
        ({"scoring": "tanh"}, ValueError, "scoring: .*softmax"),
        ({"normalize": 1}, TypeError, "normalize: "),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.route(**{"logits": np.ones(4, FLOAT32), "k": 2} | change)
