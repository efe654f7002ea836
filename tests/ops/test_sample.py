import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops import sample as op
from cukern.reference.sample import philox, probabilities, variates
from cukern.testing import Guarded, gpu
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import FLOAT16, FLOAT32, FLOATS, INT64
from tests.support import dtypes, get, layouts, put, seeds, widths
from tests.support.plans import TARGETS

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
DEFAULTS = {"top_k": 0, "temperature": 1.0, "top_p": 1.0, "min_p": 0.0}
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_p": 0.05},
    {"top_p": 0},
    {"top_k": 1},
    {"top_k": 5, "temperature": 3},
    {"top_k": 3000},
    {"min_p": 0.2},
    {"temperature": 1.7, "top_k": 50, "top_p": 0.7, "min_p": 0.05},
]


def draw(xp, logits, seeds, **settings):
    settings = {n: put(xp, v) if type(v) is np.ndarray else v for n, v in settings.items()}
    return get(cukern.sample(put(xp, logits), put(xp, np.asarray(seeds)), **settings))


def draws(xp, row, seeds, **settings):
    logits = xp.broadcast_to(put(xp, row), (len(seeds), len(row)))
    return get(cukern.sample(logits, put(xp, seeds), **settings))


def assert_follows(counts, chances):
    """Pearson's test, at about five standard deviations."""
    assert not counts[chances == 0].any()
    expected, free = counts.sum() * chances[chances > 0], np.count_nonzero(chances) - 1
    statistic = np.sum((counts[chances > 0] - expected) ** 2 / expected)
    assert statistic <= free + 5 * math.sqrt(2 * free) + 10


def test_the_generator_gives_philoxs_published_answers():
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 2**32 - 1
    assert philox([ones] * 4, [ones] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert variates(0, 2)[1] == pytest.approx(-math.log(1 - 0xE169C58D / 2**32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [2, 8, 0, 4, 2]),
        ({"temperature": 0.5}, [4, 64, 0, 16, 4]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 8, 0, 4, 0]),
        ({"top_k": 3}, [2, 8, 0, 4, 2]),  # the equals of the k-th stay
        ({"top_p": 0.7}, [0, 8, 0, 4, 0]),
        ({"top_p": 0.8}, [2, 8, 0, 4, 0]),  # of equals, the lower id comes first
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),  # a share of what top-k left
        ({"min_p": 0.3}, [0, 8, 0, 4, 0]),
        ({"min_p": 0.3, "top_p": 0.6}, [0, 8, 0, 4, 0]),  # and not of what min-p leaves
    ],
)
def test_reference_probabilities_worked_by_hand(settings, weights):
    logits = np.array([math.log(2), math.log(8), -math.inf, math.log(4), math.log(2)])
    expected = np.array(weights) / sum(weights)
    assert probabilities(logits, **DEFAULTS | settings) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [each for each in SETTINGS if each != {"temperature": 0}])
def test_reference_probabilities_against_transformers(settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, settings = 3 * random_floats((4000,), FLOAT32), DEFAULTS | settings
    warpers = [
        transformers.TemperatureLogitsWarper(float(settings["temperature"])),
        transformers.TopKLogitsWarper(settings["top_k"] or len(logits)),
        transformers.TopPLogitsWarper(settings["top_p"]),
        transformers.MinPLogitsWarper(settings["min_p"]),
    ]
    scores = torch.from_numpy(logits).double()[None]
    for warper in warpers:
        scores = warper(None, scores)
    np.testing.assert_allclose(probabilities(logits, **settings), scores.softmax(-1)[0], 1e-9)


@pytest.mark.against_reference
def test_matches_the_reference(check):
    """Only where two scores lie within float32's rounding of each other could the ids differ."""

    def per_row(logits, values):
        return testing.arrays(logits.shape[:-1], INT64, values=values, layouts=LAYOUTS)

    arguments = {
        "logits": testing.arrays(testing.shapes((1, 2, 3)), scale=[1, 4], layouts=LAYOUTS),
        "seeds": lambda logits: per_row(logits, "bits"),
        "temperature": st.sampled_from([1.0, 0.0, 0.7, 2.5]),
        "top_k": st.sampled_from([0, 0, 1, 7, 50, 1000]),
        "top_p": st.sampled_from([1.0, 0.9, 0.3]),
        "min_p": st.sampled_from([0.0, 0.1]),
        "out": lambda logits: testing.outputs(logits.shape[:-1], INT64, layouts=WRITABLE),
    }
    check(cukern.sample, reference.sample, arguments)


@pytest.mark.against_reference
@every_dtype
@pytest.mark.parametrize("width", [1, 50, 4099, 50257, 151936])
def test_each_row_with_settings_of_its_own(xp, dtype, width):
    noise = random_floats((4, len(SETTINGS), width), FLOAT32)
    kinds = [noise[0], 4 * noise[1], np.round(noise[2]), np.where(noise[3] > 1, noise[3], -np.inf)]
    logits, seeds = np.array(kinds).astype(dtype), np.arange(-20, 20).reshape(4, -1)
    settings = {
        name: np.tile([each.get(name, default) for each in SETTINGS], (4, 1))
        for name, default in DEFAULTS.items()
    }
    expected = reference.sample(logits, seeds, **settings)
    assert (draw(xp, logits, seeds, **settings) == expected).all()
    narrow = {n: v.astype(np.int32 if n == "top_k" else FLOAT32) for n, v in settings.items()}
    assert (draw(xp, logits, seeds.astype(np.int32), **narrow) == expected).all()
    for i, each in enumerate(SETTINGS):
        assert (draw(xp, logits[:, i], seeds[:, i], **each) == expected[:, i]).all()


@pytest.mark.parametrize("settings", [SETTINGS[i] for i in (0, 2, 6, 8, 9)], ids=str)
def test_the_distribution(xp, settings):
    row, count = random_floats((60,), FLOAT16), 3000 if xp is np else 2_000_000
    counts = np.bincount(draws(xp, row, np.arange(count), **settings), minlength=len(row))
    assert_follows(counts, probabilities(row, **DEFAULTS | settings))


@pytest.mark.gpu
def test_the_long_tail_of_a_vocabulary_gets_its_share(cupy):
    row = np.zeros(151936, FLOAT32)
    row[77] = 13  # so each of the others has less than two chances in a million
    bins = np.where(np.arange(len(row)) == 77, 16, np.arange(len(row)) % 16)
    counts = np.bincount(bins[draws(cupy, row, np.arange(50_000))])
    assert_follows(counts, np.bincount(bins, probabilities(row, **DEFAULTS)))


@pytest.mark.parametrize("step", [1, 2**32, -(2**63)])
def test_neighbouring_seeds_are_independent(xp, step):
    row, seeds = np.zeros(6, FLOAT32), 2 * np.arange(1500 if xp is np else 1_000_000)
    first, second = (draws(xp, row, each) for each in (seeds, seeds + step))
    assert_follows(np.bincount(6 * first + second, minlength=36), np.full(36, 1 / 36))


@given(dtypes, widths, st.integers(2, 20), seeds, st.sampled_from(SETTINGS), layouts)
def test_a_row_gives_the_same_id_anywhere(xp, dtype, width, rows, seed, settings, layout):
    logits, seeds = random_floats((rows, width), dtype, seed), seed + np.arange(rows)
    together = get(cukern.sample(Guarded(xp, logits, layout).array, put(xp, seeds), **settings))
    for row in (0, rows - 1):
        assert draw(xp, logits[row], seeds[row], **settings) == together[row]


@every_dtype
@pytest.mark.parametrize("width", [9, 40_000])
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[1], SETTINGS[-1]], ids=str)
def test_special_rows(xp, dtype, width, settings):
    logits = random_floats((5, width), dtype)
    logits[0] = logits[1] = logits[4] = -np.inf
    logits[1, -1], logits[2, 5], logits[3, [-1, 4]], logits[4, 2] = -6e4, np.nan, np.inf, np.nan
    assert draw(xp, logits, range(5), **settings).tolist() == [-1, width - 1, -1, 4, -1]


@pytest.mark.parametrize("temperature", [1e-44, 1e-30, 3e38])
def test_extreme_temperatures(xp, temperature):
    row = np.array([1, -np.inf, 2, 0], FLOAT32)
    ids = draws(xp, row, np.arange(100), temperature=temperature)
    assert set(ids) == ({2} if temperature < 1 else {0, 2, 3})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [1, -1, np.nan, np.inf]),
        ("top_k", [2**40, -1]),
        ("top_p", [1, -0.1, 1.1, np.nan]),
        ("min_p", [1, -0.1, 1.1, np.nan]),
    ],
)
def test_a_row_whose_setting_is_out_of_range_gives_minus_one(xp, name, values):
    logits = np.ones((len(values), 1), FLOAT16)
    ids = draw(xp, logits, range(len(values)), **{name: np.array(values)})
    assert ids.tolist() == [0] + [-1] * (len(values) - 1)


@pytest.mark.gpu
def test_a_graph_draws_afresh_when_its_seeds_change(cupy):
    logits = random_floats((8, 5000))
    on_gpu, seeds, ids = put(cupy, logits), put(cupy, np.arange(8)), cupy.empty(8, INT64)

    def step():
        cupy.add(seeds, 8, out=seeds)
        cukern.sample(on_gpu, seeds, top_p=0.9, out=ids)

    def replay(stream):
        step()
        graph, _ = gpu.capture(stream, step)
        for turn in (2, 3, 4):
            graph.launch(stream)
            stream.synchronize()
            assert (get(ids) == reference.sample(logits, 8 * turn + np.arange(8), top_p=0.9)).all()

    gpu.on_own_stream(replay)


@pytest.mark.gpu
def test_the_plan_for_gpus_without_clusters(cupy, plan_for):
    plan_for(op._OP, TARGETS[80])
    logits, seeds = random_floats((3, 151936)), np.arange(3)
    for each in SETTINGS:
        assert (draw(cupy, logits, seeds, **each) == reference.sample(logits, seeds, **each)).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.ones((2, 0), FLOAT16)}, ValueError, "logits: .*one column"),
        ({"logits": np.ones((2, 8))}, TypeError, "logits: .*float64"),
        ({"seeds": np.arange(1)}, ValueError, r"seeds: .*\(2,\).*\(1,\)"),
        ({"seeds": np.ones(2)}, TypeError, "seeds: .*int64, got float64"),
        ({"seeds": 7}, TypeError, "seeds: .*int"),
        ({"temperature": -1}, ValueError, "temperature: .*0 or more"),
        ({"temperature": math.inf}, ValueError, "temperature: .*finite"),
        ({"temperature": None}, TypeError, "temperature: .*a number, or an array"),
        ({"temperature": np.ones(2, FLOAT16)}, TypeError, "temperature: .*float32 or float64"),
        ({"top_k": 1.5}, TypeError, "top_k: .*integer"),
        ({"top_k": -1}, ValueError, "top_k: .*0 or more"),
        ({"top_k": np.ones(2)}, TypeError, "top_k: .*int32"),
        ({"top_p": 1.5}, ValueError, "top_p: .*0 to 1"),
        ({"top_p": [0.5, 0.5]}, TypeError, "top_p: .*list"),
        ({"min_p": math.nan}, ValueError, "min_p: .*nan"),
        ({"min_p": np.ones((2, 1))}, ValueError, r"min_p: .*\(2,\)"),
    ],
)
def test_bad_arguments(xp, change, error, message):
    call = {"logits": np.ones((2, 8), FLOAT16), "seeds": np.arange(2)} | change
    with pytest.raises(error, match=f"^{message}"):
        cukern.sample(**{n: put(xp, v) if type(v) is np.ndarray else v for n, v in call.items()})
