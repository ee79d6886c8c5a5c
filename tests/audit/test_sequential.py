"""Experiments that end early, and a probe that runs no picture twice."""

import numpy as np
import pytest
from colours import NAMES, model, picture, save

import cnnviz_cli
from cnnviz_cli.audit import repeats, trials
from cnnviz_cli.audit.sequential import forecast, until_settled, wald_p_value
from cnnviz_cli.running.session import NoModel
from cnnviz_cli.runtime.probe import on_passes


def samples(lost, gained, count=120):
    shares = [lost, gained, 1 - lost - gained]
    return np.random.default_rng(0).choice([1.0, -1.0, 0.0], (300, count), p=shares)


def test_a_forecast_by_hand():
    # With the two imagined pictures, the terms are 0, 0 and ±0.1, whose deviation is 0.1 / √2.
    reach = 2 * 0.1 / 2**0.5 * (8 * 12 / 4) ** 0.5
    assert forecast(np.zeros(2), np.full(10, 0.1), 2) == pytest.approx((-reach, reach))
    assert forecast(np.array([1.0, 0]), np.array([0.75, 0.25]), 2) == (0.75, 0.75)


def test_an_effect_that_the_whole_sample_shows_is_hardly_ever_given_up():
    evenly = np.full(120, 1 / 120)
    shown = [gaps for gaps in samples(0.17, 0.02) if gaps.mean() >= 0.1]
    given_up = [
        any(forecast(gaps[:n], evenly, trials.DEVIATIONS)[1] < 0.1 for n in range(1, 120, 3))
        for gaps in shown
    ]
    assert np.mean(given_up) < 0.02
    assert forecast(np.zeros(40), evenly, trials.DEVIATIONS)[1] < 0.1


def test_a_rare_class_that_is_yet_to_come_keeps_an_experiment_going():
    weights = np.append(np.full(115, 0.5 / 115), np.full(5, 0.1))
    assert forecast(np.zeros(100), weights, 2)[1] > 0.1


def test_wald_s_test_keeps_its_level_however_often_it_is_looked_at():
    assert wald_p_value(np.array([1, 1, 0, 1, -1])) == pytest.approx(1 / 1.7**3 / 0.3)
    alarms = [
        min(wald_p_value(gaps[:n]) for n in range(1, 61)) < 0.1 for gaps in samples(0.4, 0.4, 60)
    ]
    assert 0 < np.mean(alarms) < 0.1


@pytest.mark.parametrize("cores", [1, 8])
def test_an_arm_ends_at_the_same_row_on_any_number_of_cores(monkeypatch, cores):
    monkeypatch.setattr("cnnviz_cli.support.machine.cores", lambda: cores)
    found = until_settled(
        NoModel.of(None, print),
        "trying",
        [1, 10],
        range(50),
        lambda row, arms: [row * arm for arm in arms],
        lambda so_far: [arm for arm, own in so_far.items() if own[-1] < 20],
    )
    assert {arm: own.tolist() for arm, own in found.items()} == {1: [*range(21)], 10: [0, 10, 20]}


def test_harmless_changes_are_not_tried_on_the_whole_sample():
    for number in range(120):
        save(f"val/{NAMES[number % 3]}/{number}.png", picture(NAMES[number % 3], number))
    model("m.onnx")
    lens = cnnviz_cli.load("m.onnx", preprocess="unit", labels=NAMES)
    rows = lens.audit("val", only=["robustness"]).record["robustness"]
    assert [(20 < row["pictures"] < 40, row["confirmed"]) for row in rows] == [(True, False)] * 9


@pytest.mark.parametrize(("room", "passes"), [(1 << 20, 3), (0, 6)])
def test_the_same_pixels_run_once_unless_they_are_scaled_another_way(monkeypatch, room, passes):
    monkeypatch.setattr(repeats, "LOGIT_BYTES", room)
    model("m.onnx")
    plain = cnnviz_cli.load("m.onnx", preprocess="unit", labels=NAMES).session
    cat, dog = (np.float32(picture(name, 0)) for name in NAMES[:2])

    def answers(session):
        swapped = session.with_choices(chosen_loader="opencv")
        first = session.probe.forward(cat, []).logits
        later = session.probe.logits([dog, cat, dog]), session.probe.logits([cat, dog])
        return np.vstack([first, *later, swapped.probe.logits([cat])])

    expected, counts = answers(plain), []
    token = on_passes.set(counts.append)
    try:
        np.testing.assert_allclose(answers(repeats.remembering(plain)), expected, rtol=1e-5)
    finally:
        on_passes.reset(token)
    assert (sum(counts), expected[0].argmax(), expected[-1].argmax()) == (passes, 0, 2)
