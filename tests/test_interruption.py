import pytest

from .test_processes import run


@pytest.mark.parametrize("scheduler", ["threads", "direct", "cluster"])
def test_ctrl_c_ends_the_tasks_that_are_running(scheduler):
    assert "INTERRUPTED" in run("interrupted.py", scheduler, DASK_NUM_WORKERS="2")
