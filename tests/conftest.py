import gc
import os
from pathlib import Path
from unittest import mock

import dask
import pytest
from distributed import Client
from hypothesis import HealthCheck, Phase, settings

from .startup import sitecustomize

settings.register_profile(
    "ci",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("ci")


def pytest_collection_finish():
    """Saves time: sparse's code is compiled once for all processes, and the collector passes over the modules."""
    import sparse  # noqa: F401

    sitecustomize.cache_compiled_code()
    sitecustomize.collect_rarely()
    paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def strict(tmp_path_factory):
    """A planner error is raised, and dense expressions are planned too, so no test passes on stock Dask."""
    # All processes of a run share their compiled code, which saves minutes.
    run = (
        tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else tmp_path_factory.getbasetemp()
    )
    cache = dask.config.get("spores.cache-dir", None) or str(run / "cache")
    # So do the programs that tests start with their plans. Here, a test that looks at planning has to see it happen.
    with (
        dask.config.set({"spores.plan-cache": 0}),
        dask.config.set({"spores.strict": True, "spores.dense": "always", "spores.cache-dir": cache}),
        mock.patch.dict(os.environ, DASK_SPORES__CACHE_DIR=cache),
    ):
        yield


@pytest.fixture
def client():
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as started:
        yield started


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return folder
