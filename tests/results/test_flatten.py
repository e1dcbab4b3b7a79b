import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from rl_tracking.registry._names import safe_model_name
from rl_tracking.results._flatten import MAX_DEPTH, MAX_KEYS, MAX_LIST_LENGTH, Flattener, flatten

awkward_text = st.text(max_size=6) | st.text("ab/._ @#:", max_size=5) | st.just("k" * 300)
keys = awkward_text | st.integers(0, 3) | st.none() | st.tuples(awkward_text, st.integers(0, 2))
trees = st.recursive(
    st.just(0), lambda tree: st.dictionaries(keys, tree, max_size=4), max_leaves=25
)


def numbered(tree, counter):
    """The tree with a different number in each leaf."""
    if isinstance(tree, dict):
        return {key: numbered(value, counter) for key, value in tree.items()}
    counter.append(float(len(counter)))
    return counter[-1]


def reversed_order(tree):
    if isinstance(tree, dict):
        return {key: reversed_order(value) for key, value in reversed(tree.items())}
    return tree


@given(st.dictionaries(keys, trees, max_size=5))
def test_each_number_gets_a_legal_name_of_its_own_whatever_the_order(tree):
    values = []
    result = numbered(tree, values)
    flattener = Flattener(include=["*"])
    flat = flattener(result)
    assert sorted(flat.values()) == values
    for name in flat:
        _validate_metric_name(name)
        assert ":" not in name
    assert flatten(reversed_order(result)) == flat == flattener(result)


@given(st.text(min_size=1), st.text(min_size=1))
def test_a_key_is_named_the_same_beside_any_other(key, neighbour):
    ((name, _),) = flatten({"x": {key: 1}}).items()
    assert flatten({"x": {neighbour: 2, key: 1}})[name] == 1


@given(st.text())
def test_model_names_fit_in_a_uri(text):
    name = safe_model_name(text)
    assert name.isascii()
    assert name.replace("-", "").replace("_", "a").isalnum()


def test_awkward_keys_have_these_names_in_every_release():
    long = "start" + "x" * 290 + "_end"
    flat = flatten({"car[0]": 1, ("red", 0): 2, "a@1": 3, "a#1": 4, "a//b": 5, long: 6, "..": 7})
    names = {value: name for name, value in flat.items()}
    assert [names[value] for value in (1, 2, 3, 4, 5, 7)] == [
        "car_0-bd0a5d",
        "red_0-ec60c2",
        "a_1-e35195",
        "a_1-9fd357",
        "a_b-7a9acf",
        "key-5ec1f7",
    ]
    assert len(names[6]) <= 250
    assert names[6].startswith("start")
    assert names[6].endswith("_end")


def test_keys_that_collide_stay_apart():
    flat = flatten({"a/b": 1, "a": {"b": 2}, "n": {0: 3, "0": 4}})
    assert sorted(flat.values()) == [1, 2, 3, 4]
    assert (flat["a/b"], flat["n/0"]) == (2, 4)


def test_numbers_of_every_library_become_floats():
    import torch

    flat = flatten(
        {
            "numpy": np.int64(3),
            "half": np.float16(0.5),
            "flag": np.True_,
            "bool": True,
            "zero_d": np.array(2.0),
            "torch": torch.tensor(1.5, requires_grad=True),
            "huge": 10**400,
            "text": "12",
            "complex": 1j,
            "none": None,
        }
    )
    expected = {"numpy": 3, "half": 0.5, "flag": 1, "bool": 1, "zero_d": 2, "torch": 1.5}
    assert flat == expected | {"huge": math.inf}
    assert {type(value) for value in flat.values()} == {float}
    assert flatten({"t": torch.ones(2, 3, dtype=torch.bfloat16)})["t/count"] == 6


@pytest.mark.parametrize("values", [[1, 3], (1.0, np.float32(3)), np.array([[1], [3]]), [[1], [3]]])
def test_lists_become_statistics(values):
    assert flatten({"x": values}) == {"x/mean": 2, "x/std": 1, "x/min": 1, "x/max": 3, "x/count": 2}


def test_lists_without_numbers_are_left_out():
    assert flatten({"a": [], "b": ["1"], "c": [{"d": 1}], "e": np.array(["x"]), "f": 1}) == {"f": 1}


def test_noise_is_left_out_unless_included():
    timer = "env_runners/env_to_module_connector/timers/connectors/numpy_to_tensor"
    result = {"config": {"lr": 1}, "pid": 7, "done": False, "loss": 1, "car": {"pid": 2}, timer: 3}
    assert Flattener()(result) == {"loss": 1, "car/pid": 2}
    assert Flattener(include=["*/timers/*", "loss"])(result) == {"loss": 1, timer: 3}
    assert Flattener(exclude=["car/*"])(result) == {"loss": 1}


def deep(levels):
    return {"x": deep(levels - 1)} if levels else 1


def cycle():
    loop = {}
    loop["again"] = loop
    return loop


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: deep(MAX_DEPTH + 1), "levels"),
        (cycle, "a cycle"),
        (lambda: np.zeros(MAX_LIST_LENGTH + 1), "a list of more than"),
        (lambda: dict.fromkeys(range(MAX_KEYS * 2), 0.0), "keys"),
    ],
)
def test_past_a_limit_there_is_a_warning_and_the_rest_is_logged(make, complaint):
    said = []
    flat = Flattener(warn=lambda message, cause: said.append(message))(
        {"bad": make(), "good": {"deeper": {"loss": 1}}}
    )
    assert flat["good/deeper/loss"] == 1
    assert len(flat) <= MAX_KEYS
    assert len(said) == 1
    assert complaint in said[0]
    assert "'bad" in said[0]


@pytest.mark.parametrize("exclude", [None, ["frames*"]])
@pytest.mark.parametrize("nested", [False, True])
def test_frames_are_refused_or_skipped_without_a_copy(exclude, nested):
    frames = [np.zeros((400, 600, 3), np.uint8) for _ in range(200)]  # 144 MB
    said = []
    flattener = Flattener(exclude=exclude, warn=lambda message, cause: said.append(message))
    tracemalloc.start()
    try:
        assert flattener({"frames": [frames] if nested else frames, "a": 1}) == {"a": 1}
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert len(said) + len(flattener.take_media()) == (0 if exclude else 1)
