import json
import os
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.__main__ import main


@pytest.mark.slow
def test_the_default_report_is_on_real_data_and_says_that_it_rejects(capsys):
    main([])
    text = " ".join(capsys.readouterr().out.split())
    for phrase in ("1959Q3", "dark matter", "REJECT", "95% interval", "GMM (iterated)", "overfitting"):
        assert phrase in text
    assert text.index("The dark matter is") < text.index("reject the model") < text.index("GMM (iterated)")
    assert text.count("J = ") == text.count("S = ") == text.count("Covariance:") == 1


def test_json_holds_the_library_s_numbers(capsys):
    main(["--json", "--set", "gamma=5"])
    report = json.loads(capsys.readouterr().out)
    economy = dm.models.BillRate(gamma=5)
    fit = dm.gmm(economy.model, economy.params, economy.data)
    assert_allclose(report["dark_matter"], dm.fragility(economy.model, fit.params, economy.data).dark_matter)
    assert_allclose([report["fit"]["se"]["rho"], report["c_test"]["statistic"]], [fit.se["rho"], fit.j_test.statistic])
    assert_allclose(report["overfitting"]["mean"], 2 * report["total"] - 3)
    assert report["interval"]["low"] < report["interval"]["high"]


def test_a_built_in_economy(capsys):
    main(["disaster", "--set", "p=0.0031", "--set", "xi=3.179"])
    assert "17,204" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["time-varying-disaster", "bansal-yaron", "bansal-kiku-yaron"])
def test_every_economy_reports_as_text_and_json(capsys, name):
    main([name, "--observed-only", "--json", "--set", "sigma=0.008"])
    report = json.loads(capsys.readouterr().out)
    assert (report["params"]["sigma"], report["monte_carlo_error"]) == (0.008, 0)
    main([name, "--observed-only", "--set", "sigma=0.008"])
    assert f"equity_premium = {report['prices']['equity_premium']:.4g}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_an_economy_with_dividends_leads_with_annual_data(capsys):
    arguments = ["bansal-yaron", "--statistics", "short", "--samples", "1024"]
    main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["monte_carlo_error"] == 0 < report["annual"]["monte_carlo_error"]
    assert_allclose(report["annual"]["statistics"]["consumption_mean"]["data"], 0.0197, atol=1e-4)
    main(arguments)
    text = capsys.readouterr().out
    assert text.index("annual US data") < text.index("excess_return_mean") < text.index("added noise")


@pytest.mark.slow
def test_compare_ranks_economies(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("darkmatter_jax.__main__._COMPARED", ("habit", "bansal-yaron"))
    main(["compare", "--json", "--samples", "1024", "--plot", str(tmp_path / "ranking.pdf")])
    rows = json.loads(capsys.readouterr().out)
    assert list(rows) == ["bansal-yaron", "habit"]
    assert all(row["rejected"] for row in rows.values())
    assert (tmp_path / "ranking.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["disastr"], "Did you mean 'disaster'"),
        (["disaster", "--set", "xii=4"], "Did you mean 'xi'"),
        (["disaster", "--set", "xi=2"], "infinite"),
        (["bansal-yaron", "--set", "rho=1"], "stationary"),
        (["--plot", "bars.doc"], "kind of file"),
        (["--plot", "no/such/bars.png"], "no folder"),
        (["disaster", "--periods", "9"], "--effective-sample"),
        (["compare", "--set", "rho=0.9"], "one economy"),
        (["disaster", "--seed", "1"], "annual data"),
        (["habit", "--statistics", "shrt"], "short"),
        (["--set", "gamma"], "NAME=NUMBER"),
        (["--set", "gamma=nan"], "NAME=NUMBER"),
    ],
)
def test_bad_arguments_exit_with_a_message(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


@pytest.mark.slow
def test_the_effective_sample_and_a_plot_can_be_added(capsys, tmp_path):
    main(["disaster", "--json", "--effective-sample", "--periods", "400", "--plot", str(tmp_path / "bars.pdf")])
    found = json.loads(capsys.readouterr().out)["effective_sample"]
    assert found["ratio"] == (found["rows"] + found["extra"]) / found["rows"] > 5
    assert (tmp_path / "bars.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_compiled_code_is_kept_only_in_a_private_folder(tmp_path, mode, is_used):
    folder = tmp_path / "darkmatter_jax"
    folder.mkdir()
    folder.chmod(mode)
    command = [sys.executable, "-m", "darkmatter_jax", "disaster", "--set", "xi=2"]
    done = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, timeout=99)
    assert (done.returncode, any(folder.iterdir())) == (2, is_used)
