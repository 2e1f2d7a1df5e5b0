from hypothesis import given, strategies as st

from jaxhooks import Schedule
from jaxhooks.engine.planner import Agenda, Planner

schedules = st.builds(
    Schedule, every_steps=st.integers(1, 50), first_step=st.none() | st.integers(0, 80)
)


def picks(schedule, step):
    first = schedule.every_steps if schedule.first_step is None else schedule.first_step
    return step >= first and (step - first) % schedule.every_steps == 0


@given(schedules, st.integers(0, 200), st.integers(0, 200))
def test_a_schedule_depends_on_the_step_alone(schedule, first, last):
    expected = [step for step in range(first, last + 1) if picks(schedule, step)]
    assert list(schedule.steps_in(first, last)) == expected


@given(st.lists(schedules, max_size=3), st.integers(0, 99), st.integers(1, 200), st.integers(1, 40))
def test_runs_end_on_their_grid_at_pauses_and_nowhere_else(schedules, start, more, length):
    agendas = [Agenda(schedule, pauses=True) for schedule in schedules]
    planner, step, ends = Planner(agendas, start + more, length), start, []
    planner.start_at(start, 0.0, served=True)
    while step < start + more:
        step = planner.end_of_run(step + 1, step + 1, length=1)
        ends.append(step)
        due = planner.take_pause(step, final=False) if step >= planner.next_pause else []
        assert due == [hook for hook, schedule in enumerate(schedules) if picks(schedule, step)]

    assert ends == [
        step
        for step in range(start + 1, start + more + 1)
        if (step - start) % length == 0
        or step == start + more
        or any(picks(schedule, step) for schedule in schedules)
    ]
