import math

from hypothesis import given, strategies as st

from jaxhooks.goal import Goal


@given(st.lists(st.integers(-3, 3) | st.just(math.nan)), st.sampled_from(["min", "max"]))
def test_following_scores_as_they_come_finds_the_best_of_them_all(scores, best):
    goal, step, value = Goal("score", best), None, None
    for number, score in enumerate(scores):
        if goal.improves(score, value):
            step, value = number, score
    assert step == goal.best_step({n: {"score": score} for n, score in enumerate(scores)})
    numbers = [score for score in scores if not math.isnan(score)]
    assert value == {"min": min, "max": max}[best](numbers, default=None)
