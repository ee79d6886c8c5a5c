import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from sklearn import metrics

from cnnviz_cli.tasks.classes import measures
from cnnviz_cli.tasks.classes.measures import Answers, WrongAnswer
from cnnviz_cli.tasks.statistics import calibration, mcnemar, wilson_interval

SEEDS = st.integers(0, 10**6)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.filterwarnings("ignore:y_pred contains")
@given(SEEDS, st.sampled_from([2, 3, 12]))
def test_one_label_measures_are_scikit_learns(seed, count):
    random = np.random.default_rng(seed)
    true = np.append(random.integers(count, size=30), [0, 1])
    truth = np.eye(count, dtype=bool)[true]
    logits = random.normal(size=truth.shape) + truth
    logits = logits.round() if count == 2 else logits  # ties
    answers, said = Answers(logits, softmax(logits), False), logits.argmax(1)
    known, matrix = np.ones_like(truth), np.zeros((count, count))
    for one in measures.confusions(answers, truth):
        matrix[one["truth"], one["predicted"]] = one["count"]
    assert (matrix == metrics.confusion_matrix(true, said, labels=range(count))).all()
    assert answers.right(truth).mean() == metrics.accuracy_score(true, said)
    expected = metrics.precision_recall_fscore_support(
        true, said, labels=range(count), zero_division=np.nan
    )
    for name, values in zip(("precision", "recall", "f1", "count"), expected, strict=True):
        got = np.array([row[name] for row in measures.class_measures(answers, truth, known)], float)
        assert got == approx(values, nan_ok=True)
    got = measures.overall_measures(answers, truth, known)
    assert got["balanced_accuracy"] == approx(metrics.balanced_accuracy_score(true, said))
    assert got["macro_f1"] == approx(
        metrics.f1_score(true, said, labels=np.unique(true), average="macro")
    )
    if count == 2:
        margin = logits[:, 1] - logits[:, 0]
        assert got["roc_auc"] == approx(metrics.roc_auc_score(true, margin))
        assert got["average_precision"] == approx(metrics.average_precision_score(true, margin))
    if count == 12:
        top = metrics.top_k_accuracy_score(true, logits, k=5, labels=range(count))
        assert got["top_5_accuracy"] == approx(top)


@given(SEEDS)
def test_several_label_measures_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = np.vstack([random.random((30, 3)) < 0.4, np.eye(3, dtype=bool)])
    logits = random.normal(size=truth.shape) + 2 * truth - 1
    answers = Answers(logits, 1 / (1 + np.exp(-logits)), True)
    assert answers.right(truth).mean() == metrics.accuracy_score(truth, logits > 0)
    assert measures.overall_measures(answers, truth, np.ones_like(truth)) == approx(
        {
            "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
            "macro_f1": metrics.f1_score(truth, logits > 0, average="macro"),
            "mean_average_precision": metrics.average_precision_score(truth, logits),
            "label_accuracy": 1 - metrics.hamming_loss(truth, logits > 0),
        }
    )


def test_intervals_tests_and_calibration_by_hand():
    assert wilson_interval(8, 10) == approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 20) == approx((0, 0.1611), abs=1e-4)
    assert wilson_interval(0, 0) == (0, 1)
    first = np.array([True] * 8 + [False] * 2 + [True] * 5)
    second = np.array([False] * 8 + [True] * 7)
    assert mcnemar(first, second) == approx(2 * (1 + 10 + 45) / 1024)
    assert mcnemar(first, first) == 1
    assert mcnemar(np.arange(20_000) < 10_100, np.arange(20_000) >= 10_100) == approx(0.159, 0.01)
    error, bins = calibration(np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 0, 1, 1], bool))
    assert (error, [part["count"] for part in bins]) == (approx(0.45), [2, 2])


def test_the_surest_mistake_comes_first_even_where_probabilities_saturate():
    logits = np.array([[0, 1], [0, 50], [9, 0], [0, 60]], np.float32)
    truth = np.eye(2, dtype=bool)[[0, 0, 0, 0]]
    found = measures.wrong_answers(
        Answers(logits, softmax(logits), False), truth, np.ones_like(truth)
    )
    assert found == [WrongAnswer(3, 0, 1), WrongAnswer(1, 0, 1), WrongAnswer(0, 0, 1)]


def test_tied_logits_are_not_all_in_the_top_five():
    truth, logits = np.eye(12, dtype=bool), np.zeros((12, 12))
    answers = Answers(logits, softmax(logits), False)
    assert measures.overall_measures(answers, truth, truth | True)["top_5_accuracy"] == 5 / 12


def test_an_uncertain_label_counts_for_nothing():
    logits = np.array([[3, 3], [3, -3], [-3, 3]], np.float32)
    truth, known = (
        np.array([[1, 0], [1, 0], [0, 1]], bool),
        np.array([[1, 0], [1, 1], [1, 1]], bool),
    )
    answers = Answers(logits, 1 / (1 + np.exp(-logits)), True)
    assert answers.right(truth, known).all()
    assert [row["precision"] for row in measures.class_measures(answers, truth, known)] == [1, 1]
    assert measures.wrong_answers(answers, truth, known) == []


@given(SEEDS)
def test_each_threshold_gives_scikit_learns_measures(seed):
    random = np.random.default_rng(seed)
    true = np.append(random.integers(2, size=30), [0, 1])
    truth = np.eye(2, dtype=bool)[true]
    logits = random.normal(size=truth.shape) + truth
    answers = Answers(logits, softmax(logits), False, 0.33)
    (row,) = [
        r for r in measures.at_thresholds(answers, truth, truth | True) if r["threshold"] == 0.33
    ]
    said = softmax(logits)[:, 1] > 0.33
    assert row["accuracy"] == answers.right(truth).mean() == metrics.accuracy_score(true, said)
    assert row["recall"] == metrics.recall_score(true, said)
    assert row["specificity"] == metrics.recall_score(true, said, pos_label=0)
    assert row["precision"] == metrics.precision_score(true, said)
