"""The options that the manual gives for other packages' GMM reproduce them."""

import numpy as np
import pytest
from helpers import assert_fit, euler, euler_data
from linearmodels.asset_pricing import LinearFactorModelGMM
from linearmodels.datasets import french
from numpy.testing import assert_allclose
from statsmodels.sandbox.regression.gmm import GMM

import darkmatter_jax as dm


def moments(p, x):
    return (x - p[0]) * (1 + p[1] * x[:, ::-1]) - p[1]


@pytest.mark.slow
def test_two_step_gmm_matches_r():
    fit = dm.gmm(euler, [0.99, 1.0], euler_data(), "two-step", dm.HAC(prewhiten=True, column_weights=[1] * 3))
    assert_allclose(fit.j_test.statistic, 10.545856, rtol=1e-5)


def test_two_step_gmm_matches_statsmodels(rng):
    x = rng.exponential(size=(200, 3)) * [1, 1.3, 0.8]

    class Peer(GMM):
        def momcond(self, params):
            return moments(params, x)

    options = {"maxiter": 2, "inv_weights": np.eye(3), "wargs": {"centered": False}}
    peer = Peer(x[:, 0], x[:, :2], None, k_moms=3, k_params=2)
    expected = peer.fit(np.array([1.0, 0]), optim_args={"gtol": 1e-12, "disp": 0}, **options)
    fit = dm.gmm(moments, [1.0, 0], x, "two-step", dm.Robust(center=False), errors="textbook")
    assert_fit(fit, expected.params, expected.bse)
    assert_allclose([fit.j_test.statistic, fit.j_test.chi2_pvalue], expected.jtest()[:2], rtol=1e-5)


def test_a_factor_model_matches_linearmodels():
    frame = french.load()[-400:]
    returns = frame[["S1V1", "S1V5", "S5V1", "S5V5"]].sub(frame["RF"], axis=0)

    def factor_model(p, d):
        shock = d["f"] - p["mu"]
        errors = d["r"] - p["beta"] * (p["premium"] + shock)[:, None]
        return {"alpha": errors, "beta": errors * d["f"][:, None], "mean": shock}

    peer = LinearFactorModelGMM(returns, frame[["MktRF"]]).fit(steps=50, disp=0, debiased=False)
    start = {"beta": np.ones(4), "premium": 0.0, "mu": 0.0}
    data = {"r": returns.to_numpy(), "f": frame["MktRF"].to_numpy()}
    fit = dm.gmm(factor_model, start, data, covariance=dm.Robust(), errors="textbook")
    expected = [peer.risk_premia.iloc[0], peer.risk_premia_se.iloc[0], peer.j_statistic.stat]
    assert_allclose([fit.params["premium"], fit.se["premium"], fit.j_test.statistic], expected, rtol=1e-3)
