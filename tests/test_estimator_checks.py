import pytest
from sklearn.utils.estimator_checks import check_estimator

from spores_dask import models

_TOLERANCE = "it asks for 1e-7, and the solver stops at its own `tol`"
_UNCONVERGED = dict.fromkeys(
    ["check_transformer_general", "check_transformer_data_not_an_array"],
    "`fit_transform` and `transform` agree only after many hundreds of multiplicative updates",
)
_WEIGHTS = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
    _TOLERANCE,
)


class ALS(models.ALS):
    """The checks would call `predict(X)`, and ALS predicts cells. So they see the transformer alone."""

    @property
    def predict(self):
        raise AttributeError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "exceptions"),
    [
        (ALS(2, max_iter=3), {}),
        (models.PNMF(2, max_iter=20), _UNCONVERGED),
        (models.PCA(1), {}),
        (models.GLM(alpha=1e-3), _WEIGHTS),
        (models.L2SVM(), _WEIGHTS),
        (models.MLR(), _WEIGHTS),
    ],
    ids=["ALS", "PNMF", "PCA", "GLM", "L2SVM", "MLR"],
)
def test_scikit_learn_checks(model, exceptions):
    results = check_estimator(model, expected_failed_checks=exceptions, on_fail=None)
    assert not [(r["check_name"], str(r["exception"])[:200]) for r in results if r["status"] == "failed"]
    assert sum(r["status"] == "passed" for r in results) > 40
