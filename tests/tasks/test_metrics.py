"""The metrics of classes equal scikit-learn's, and their pseudo-values are those of a literal jackknife."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score, precision_recall_fscore_support

from tuneproof.tasks.metrics import NO_CLASS, class_counts, metric_value, pseudo_values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
ROWS = st.lists(st.tuples(st.integers(0, 4), st.integers(NO_CLASS, 5), st.integers(0, 25)), min_size=1, max_size=40)
"""A gold class, a given one and an item. Some classes are never gold, and some items have several rows."""


def by_scikit_learn(metric, gold, replies, items):
    weights = 1 / np.bincount(items)[items]
    if metric == "balanced_accuracy":
        return balanced_accuracy_score(gold, replies, sample_weight=weights)
    labels = np.unique(gold) if metric == "macro_f1" else [int(metric.removeprefix("f1:"))]
    return f1_score(gold, replies, labels=labels, average="macro", sample_weight=weights, zero_division=0)


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "f1:2"])
@given(rows=ROWS)
def test_a_metric_equals_scikit_learns(metric, rows):
    gold, replies, items = np.transpose(rows)
    assert metric_value(metric, gold, replies, items) == pytest.approx(by_scikit_learn(metric, gold, replies, items))
    alone = np.arange(len(gold))
    assert metric_value(metric, gold, replies) == pytest.approx(by_scikit_learn(metric, gold, replies, alone))


@given(ROWS)
def test_macro_f1_equals_scikit_learns_default_where_every_reply_is_some_gold(rows):
    gold, replies, _ = np.transpose(rows)
    replies = np.where(np.isin(replies, gold), replies, gold[0])
    assert metric_value("macro_f1", gold, replies) == pytest.approx(f1_score(gold, replies, average="macro"))


@given(ROWS)
def test_each_class_has_scikit_learns_precision_and_recall(rows):
    gold, replies, _ = np.transpose(rows)
    counts, labels = class_counts(gold, replies), np.unique(gold)
    expected = precision_recall_fscore_support(gold, replies, labels=labels, zero_division=0)
    np.testing.assert_allclose(np.array([counts.precision, counts.recall, counts.f1, counts.gold])[:, labels], expected)


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "f1:2"])
@given(rows=ROWS.filter(lambda rows: len({item for _, _, item in rows}) > 1))
def test_pseudo_values_are_those_of_leaving_each_item_out(metric, rows):
    gold, replies, items = np.transpose(rows)
    whole, kept = by_scikit_learn(metric, gold, replies, items), [items != item for item in np.unique(items)]
    without = np.array([by_scikit_learn(metric, gold[rest], replies[rest], items[rest]) for rest in kept])
    literal = len(kept) * whole - (len(kept) - 1) * without
    np.testing.assert_allclose(pseudo_values(metric, gold, replies, items), literal - literal.mean() + whole, atol=1e-9)


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "f1:2"])
def test_pseudo_values_tell_how_much_the_metric_varies_between_test_sets(metric):
    random, scores, errors = np.random.default_rng(0), [], []
    for _ in range(400):
        gold = random.choice(3, size=200, p=[0.64, 0.2, 0.16])
        replies = np.where(random.random(200) < np.array([0.9, 0.6, 0.3])[gold], gold, random.integers(-1, 3, 200))
        values = pseudo_values(metric, gold, replies)
        scores.append(values.mean())
        errors.append(values.std(ddof=1) / np.sqrt(len(values)))
    assert np.mean(errors) == pytest.approx(np.std(scores), rel=0.1)
