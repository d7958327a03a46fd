"""When a cluster gets the plugin that keeps fill values. `test_processes.py` checks what the plugin does."""

from .test_processes import run


def test_only_sparse_arrays_and_our_tasks_wait_for_the_plugin_and_a_refusal_is_an_error():
    run("clusters.py", "triggers")
