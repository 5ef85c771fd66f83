"""Each judge on answers whose agreement is known."""

from pathlib import Path

import numpy as np
import pytest

from paddle_qat._command.split import split_examples
from paddle_qat._judging.choice import choose_judge
from paddle_qat._judging.verdict import Reference, least_change, margin_of
from paddle_qat._pictures.config import Meaning
from paddle_qat._pictures.examples import LEVEL, PIXEL, ArrayExample, Input

PICTURE = {"x": np.zeros((1, 3, 8, 8), "float32")}


def floats(values):
    return np.array(values, "float32")


def judged(wanted, given, meaning=None):
    judge = choose_judge(meaning or Meaning(), None, PICTURE, wanted)
    sums = judge.compare(judge.read(wanted), judge.read(given))
    return judge.task, sums["kept"] / sums["total"], judge.details(sums)


def test_classes_and_labels():
    wanted, given = [floats([[0.1, 0.9], [0.6, 0.4]])], [floats([[0.4, 0.6], [0.4, 0.6]])]
    assert judged(wanted, given)[:2] == ("class", 0.5)
    assert judged([np.array([3, 1, 2, 0])], [np.array([3, 1, 2, 2])])[:2] == ("class", 0.75)
    wanted, given = [floats([[0.9, 0.8, 0.1, 0.7]])], [floats([[0.9, 0.2, 0.1, 0.2]])]
    assert judged(wanted, given, Meaning("labels"))[:2] == ("labels", 0.5)


def test_text_is_compared_without_repeats_blanks_and_spaces():
    wanted = [np.eye(4, dtype="float32")[[[1, 1, 0, 2], [1, 0, 1, 0], [0, 0, 0, 0]]]]
    given = [np.eye(4, dtype="float32")[[[1, 3, 2, 2], [1, 1, 1, 0], [0, 0, 0, 0]]]]
    assert judged(wanted, given, Meaning(labels=("a", "b"))) == (
        "text",
        0.5,
        {"sure_lines_kept": 0.5},
    )
    with pytest.raises(ValueError, match="4 classes, but its list has 5"):
        judged(wanted, given, Meaning(labels=tuple("abcde")))


def test_boxes_are_found_once_and_in_their_class():
    wanted = [[0, 0.9, 0, 0, 10, 10], [1, 0.8, 20, 0, 30, 10], [1, 0.7, 40, 0, 50, 10]]
    given = [[0, 0.9, 3, 0, 13, 10], [0, 0.8, 0, 0, 10, 10], [0, 0.8, 20, 0, 30, 10]]
    given += [[1, 0.7, 44, 0, 54, 10], [1, 0.4, 40, 0, 50, 10]]
    task, agreement, details = judged(*([floats(x), np.array([len(x)])] for x in (wanted, given)))
    assert (task, agreement) == ("boxes", 1 / 3.5)
    assert details == {"boxes_found": 1 / 3, "boxes_added": 1}
    assert judged([floats(wanted), np.array([3])], [floats([[-1]]), np.array([0])])[1] == 0


def test_a_detector_without_nms():
    boxes = floats([[[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]]])
    wanted, given = floats([[[0.9, 0.8, 0.7]]]), floats([[[0.6, 0.9, 0.3]]])
    details = {"boxes_found": 0.5, "boxes_added": 0}
    assert judged([boxes, wanted], [boxes, given]) == ("boxes", 1 / 1.5, details)


def test_boxes_of_text():
    wanted, given = np.zeros((2, 1, 1, 80, 80), "float32")
    wanted[..., 10:15, 10:60] = wanted[..., 40:45, 10:60] = 0.9
    given[..., 12:17, 10:60], given[..., 40:45, 10:60], given[..., 70:72, 10:60] = 0.9, 0.4, 0.9
    details = {"boxes_found": 0.5, "boxes_added": 0}
    assert judged([wanted], [given], Meaning("text-boxes")) == ("text-boxes", 1 / 1.5, details)


def test_the_background_does_not_hide_a_lost_mask():
    wanted, given = np.zeros((2, 1, 50, 50), "int32")
    wanted[0, :2, :2], given[0, :2, :1], given[0, 0, 1] = 1, 1, 2
    assert judged([wanted], [given])[:2] == ("masks", 2 / 5)
    scores = ([np.eye(3, dtype="float32")[y].transpose(0, 3, 1, 2)] for y in (wanted, given))
    assert judged(*scores)[:2] == ("masks", 2 / 5)


def test_anything_else_is_judged_in_decibels():
    y = floats(np.random.default_rng(0).normal(5, 2, (1, 3, 200, 200)))
    task, agreement, details = judged([y], [y + 0.02])
    assert (task, round(agreement, 3), round(details["error_db"])) == ("values", 0.99, -40)
    assert judged([y], [y * np.nan])[1] == 0
    judge = choose_judge(Meaning(), None, PICTURE, [y])
    assert [least_change(judge, PICTURE, [x]) for x in (y, y[:, :, 0, 0])] == [LEVEL, PIXEL]


def test_a_task_that_the_outputs_do_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"gives text-boxes, but .*\[\[1, 2\]\]"):
        judged([floats([[0.5, 0.5]])], [], Meaning("text-boxes"))


def examples_of(folder, arrays):
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    inputs = (Input("x", (-1, *arrays[0].shape[1:]), "float32"),)
    return [ArrayExample(folder / f"{index}.npy", inputs) for index in range(len(arrays))]


def test_the_floor_is_what_float_keeps_when_the_picture_moves(tmp_path):
    """The class is whether the spot is in the right half. One in four lies just left of that."""
    spots = np.eye(8, dtype="float32")[[1, 3, 5, 6], None, None, None].repeat(8, 3)

    def runner(inputs):
        return ([np.array([feeds["x"][0, 0, 0].argmax() // 4])] for feeds in inputs)

    judge = choose_judge(Meaning(), None, PICTURE, [np.array([0])])
    reference = Reference(judge, examples_of(tmp_path, spots), runner, PIXEL)
    assert (reference.floor.agreement, reference.verdict_on(runner).agreement) == (0.75, 1)
    assert [case.example.path.name for case in reference.floor.worst(9)] == ["1.npy"]


def test_the_margin_covers_the_truth_where_boxes_fail_together():
    random, totals = np.random.default_rng(0), np.full(30, 20.0)
    draws = random.binomial(20, random.beta(2, 0.5, (400, 30))).astype(float)
    covered = [abs(x.mean() / 20 - 0.8) <= margin_of(x, totals, True) for x in draws]
    assert 0.9 < np.mean(covered) < 0.99
    assert margin_of(np.ones(10), np.ones(10), True) == 0.3


def test_no_example_is_on_two_sides_even_as_a_copy(tmp_path):
    rows = np.arange(40.0).reshape(2, 20, 1)
    examples = examples_of(tmp_path, [*rows, rows[0]])
    split = split_examples(examples)
    assert [len(part) for part in split] == [16, 10, 14]
    assert sorted(x.feeds()["x"].item() for part in split for x in part) == [*range(40)]
    split = split_examples(examples, held_out=examples[2:])
    assert {x.path for x in split.learning + split.choosing} == {Path(tmp_path, "1.npy")}
