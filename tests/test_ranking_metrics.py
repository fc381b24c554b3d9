"""Ranking figures against scikit-learn, every order of the ties, and whole lists."""

from itertools import permutations

import clicks
import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import jaxfm
from jaxfm.tasks.metrics import ranking_figures


def figures(score, gain, k):
    query, score, gain = np.indices(score.shape)[0].ravel(), score.ravel(), gain.ravel()
    return ranking_figures(query, score, gain, (query[gain > 0], gain[gain > 0]), query[-1] + 1, k)


def of_one_list(shown, relevant, k):
    """From the gains in the order shown, and those of everything that is relevant."""
    shown, ranks = np.array(shown[:k], float), np.flatnonzero(shown[:k]) + 1
    dcg, ideal = (
        sum(gain / np.log2(at + 2) for at, gain in enumerate(gains))
        for gains in (shown, sorted(relevant, reverse=True)[:k])
    )
    return {
        "ndcg": dcg / (ideal or 1),
        "recall": len(ranks) / max(len(relevant), 1),
        "precision": len(ranks) / k,
        "hr": float(len(ranks) > 0),
        "map": sum((at + 1) / rank for at, rank in enumerate(ranks)) / max(min(len(relevant), k), 1),
        "mrr": 1 / ranks[0] if len(ranks) else 0,
    }


def mean_of(lists):
    return {name: np.mean([each[name] for each in lists]) for name in lists[0]}


@pytest.mark.parametrize("n_scores", [1, 3, 10**6])
@pytest.mark.parametrize("k", [1, 5, 20])
def test_ndcg_is_that_of_scikit_learn(n_scores, k):
    rng = np.random.default_rng(0)
    score, gain = rng.integers(n_scores, size=(30, 12)), rng.poisson(0.3, (30, 12)).astype(float)
    expected = [ndcg_score([one], [two], k=k) for one, two in zip(gain, score, strict=True)]
    np.testing.assert_allclose(figures(score, gain, k)["ndcg"], expected, atol=1e-12)


@pytest.mark.parametrize("k", [1, 3, 7])
def test_ties_give_the_mean_over_their_orders(k):
    rng = np.random.default_rng(k)
    scores, gains = rng.integers(3, size=(25, 5)), rng.poisson(0.7, (25, 5)).astype(float)
    found = figures(scores, gains, k)
    for query, (score, gain) in enumerate(zip(scores, gains, strict=True)):
        orders = [order for order in map(list, permutations(range(5))) if (np.diff(score[order]) <= 0).all()]
        expected = mean_of([of_one_list(gain[order], gain[gain > 0], k) for order in orders])
        assert {name: values[query] for name, values in found.items()} == pytest.approx(expected)


def test_evaluate_judges_the_lists_of_recommend():
    # User 0 has a repeat, a second item and an unknown one. The two unseen users are two queries.
    test = {
        "user": np.append(clicks.TEST["user"], [0, 0, 0, 98, 99]),
        "item": np.append(clicks.TEST["item"], [clicks.TEST["item"][0], 1, 77, 16, 4]),
    }
    fitted, users, lists = clicks.fitted("squared"), np.unique(test["user"]), []
    shown = jaxfm.recommend(fitted, {"user": users}, k=4, exclude=clicks.TRAIN)[0]
    for user, items in zip(users, shown, strict=True):
        relevant = set(test["item"][test["user"] == user])
        lists.append(of_one_list([item in relevant for item in items], [1] * len(relevant), 4))
    assert jaxfm.evaluate(fitted, test, k=4, exclude=clicks.TRAIN) == pytest.approx(mean_of(lists))


def test_a_model_that_ties_everything_scores_as_chance():
    fitted = clicks.fitted("squared")
    flat = jaxfm.from_params(
        jaxfm.FMParams(*(0 * part for part in fitted.params)), fitted.encoder, fitted.task
    )
    assert jaxfm.evaluate(flat, clicks.TEST, k=6, exclude=clicks.TRAIN)["hr"] == pytest.approx(6 / 24)
