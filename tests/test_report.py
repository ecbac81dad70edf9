"""Tables for a paper, and batches of results."""

import re

import jax
import numpy as np
import pytest
from helpers import AT_ZERO, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.report import Report, Table, number, probability
from darkmatter_jax.report.digits import rounded_for_print
from darkmatter_jax.report.latex import escape, paragraph


@pytest.fixture(scope="module")
def fit():
    return dm.gmm(two_signals(), AT_ZERO, noise(), covariance=dm.Robust())


def cells(latex):
    return [[cell.strip() for cell in line[:-2].split(" & ")] for line in latex.splitlines() if line.endswith(r"\\")]


def stacked(result, shape):
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (*shape, *np.shape(leaf))).copy(), result)


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (4.59e-5, {}, "0.00004590"),
        (-4.59e-5, {"digits": 2}, "$-0.000046$"),
        (4.59e-12, {"digits": 3}, r"$4.59\times10^{-12}$"),
        (2e12, {"digits": 1}, r"$2\times10^{12}$"),
        (0.5, {}, "0.5000"),
        (99.96, {"digits": 2}, "100"),
        (-12345.6, {"digits": 3}, "$-12{,}346$"),
        (-1e-9, {"decimals": 2}, "0.00"),
        (7, {"decimals": 2}, "7"),
        (-np.inf, {}, r"$-\infty$"),
        (np.nan, {}, "--"),
    ],
)
def test_numbers_are_typeset(value, options, expected):
    with rounded_for_print(**options):
        assert cells(Report("", [Table((), [["x", value]])]).latex()) == [["x", expected]]
    assert number(0.5) == "0.5"


def test_any_character_becomes_ascii():
    assert escape("γ₁ β̂ é_\\") == (
        r"\ensuremath{\gamma}\textsubscript{1} \ensuremath{\hat{\beta}} \'{e}\_\textbackslash{}"
    )
    everything = paragraph(" ".join(map(chr, range(0x3000))), {})
    assert everything.isascii()
    assert everything.isprintable()


def test_symbols_replace_names_and_leave_words_alone():
    table = Table(["", "a"], [["fragility of a", "1959-01"], ["a[1]", "x1e-05"], ["a_b", "(2e-05)"]])
    latex = Report("", [table, "It is a test, with p = 1e-05. Nuisance: a."]).latex(symbols={"a": r"\alpha"})
    alpha = r"\ensuremath{\alpha}"
    assert cells(latex) == [
        ["", alpha],
        [f"fragility of {alpha}", "1959-01"],
        [alpha + "{[}1]", "x1e-05"],
        [r"a\_b", "(0.00002)"],
    ]
    assert f"It is a test, with p = 0.00001. Nuisance: {alpha}." in latex


def test_a_fit_s_table_has_the_chosen_digits_and_needs_no_package(fit):
    for result in (fit, dm.side_by_side([fit])):
        latex = result.to_latex(symbols={"theta": r"$\theta$"}, decimals=2)
        assert cells(latex)[1][:2] == [r"$\theta$", re.sub("-.*", r"$\g<0>$", f"{float(fit.params['theta']):z.2f}")]
        assert re.findall(r"^\\(\w+rule)$", latex, re.MULTILINE) == re.findall(r"providecommand\{\\(\w+)", latex)
    for options in ({"digits": 0}, {"digits": 2, "decimals": 2}, {"symbols": ["theta"]}, {"symbols": {"theta": 1}}):
        with pytest.raises((ValueError, TypeError), match=r"`digits`|`symbols`"):
            fit.to_latex(**options)


def test_a_batch_prints_its_range_and_its_failures_and_has_a_frame(fit):
    fits = stacked(fit, (7,))
    fits.params["theta"][:] = [1, 2, 3, np.nan, 4, 5, 9]
    fits.status[3] = dm.Status.NOT_IDENTIFIED
    assert ["params.theta", "1", "3.5", "9"] in [line.split() for line in str(fits).splitlines()]
    assert "1 of the 7 failed (NOT_IDENTIFIED)" in fits._repr_html_()
    frame = fits.to_frame()
    assert_allclose(frame["params.theta"], fits.params["theta"])
    assert list(frame["status"][2:4]) == ["OK", "NOT_IDENTIFIED"]
    assert list(fit.to_frame().index) == ["theta"]


def test_a_batch_with_two_axes_is_indexed_by_both(fit):
    tests = stacked(fit.j_test, (2, 2))
    tests.statistic[1, 0] = 5
    assert tests.to_frame().loc[(1, 0), "statistic"] == 5
    assert "a batch of 2 × 2" in str(tests)
    assert len(fit.j_test.to_frame()) == 1
    assert "ShapeDtypeStruct" in str(jax.eval_shape(lambda: tests))


def test_side_by_side_keeps_a_fits_cautions_and_states_shared_conventions_once(rng):
    def moments(p, d):
        return d["z"] * (d["y"] - p["b"] * d["x"])[:, None]

    data = {"z": rng.normal(size=(200, 2)), "x": rng.normal(size=200), "y": rng.normal(size=200)}
    weak = dm.gmm(moments, {"b": 0.0}, data, "one-step", dm.Robust())
    strong = dm.gmm(moments, {"b": 0.0}, data | {"x": data["z"][:, 0]}, "one-step", dm.Robust())
    table = dm.side_by_side({"weak": weak, "strong": strong})
    symbols = {"b": r"$\beta$", "weak": "$W$"}
    assert ["weakly identified", r"$\beta$", ""] in cells(table.to_latex(symbols=symbols, notes=False))
    latex = table.to_latex(symbols=symbols)
    assert "$W$: Identification is WEAK" in latex
    assert latex.count("WEAK") == latex.count("Rows: 200") == 1


def test_a_p_value_is_not_rounded_to_zero_and_a_test_does_not_vanish_with_the_notes(fit):
    with rounded_for_print(decimals=2):
        assert [probability(0.0026), probability(0.026)] == ["< 0.01", "0.03"]
    assert fit.j_test.to_latex(notes=False) == fit.j_test.to_latex() != ""
