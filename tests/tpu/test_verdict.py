"""Properties of the verdict, over every mix of workers' reports."""

from hypothesis import given, strategies as st
from jaxhooks_tpu.verdict import Outcome, judge
from jaxhooks_tpu.workers import Report


def exited(*statuses):
    return st.builds(
        Report,
        st.just("w"),
        st.just("exited"),
        status=st.sampled_from(statuses),
        ended_at=st.integers(0, 3),
    )


def among(special, others):
    return st.tuples(special, st.lists(others, max_size=4)).flatmap(
        lambda drawn: st.permutations([drawn[0], *drawn[1]])
    )


RUNNING = st.just(Report("w", "running"))
CUT_OFF = exited(143) | st.just(Report("w", "lost"))


@given(among(CUT_OFF, CUT_OFF | RUNNING | exited(0, 1, 134, 137)))
def test_whatever_its_peers_die_of_a_worker_that_was_cut_off_means_a_restart(reports):
    assert judge(reports).outcome is Outcome.INTERRUPTED


@given(among(exited(3), RUNNING | exited(0, 134)))
def test_an_own_error_gives_its_status_rather_than_the_aborts_that_it_caused(reports):
    verdict = judge(reports)
    assert (verdict.outcome, verdict.exit_status) == (Outcome.FAILED, 3)


@given(among(st.just(Report("w", "unreachable")), RUNNING | exited(0, 1, 143)))
def test_nothing_is_concluded_while_a_worker_is_silent(reports):
    assert judge(reports).outcome is Outcome.UNKNOWN
