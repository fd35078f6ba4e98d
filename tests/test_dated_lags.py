"""A series of dates has the lags of its own calendar, and so the fit of the same series numbered 0, 1, 2 and so on."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import jaxmle
from jaxmle import plots

STEPS = np.delete(np.arange(42), [7, 8, 30])  # The last two are forecast.
Y = signal.lfilter([1.0], [1.0, 0.6], np.random.default_rng(3).normal(size=42))[STEPS[:-2]]
CALENDARS = {
    "3 months": pd.period_range("1990Q2", periods=42, freq="Q"),
    "1 month": pd.date_range("2001-01-31", periods=42, freq="BME"),
    "12 months": pd.date_range("1900-01-01", periods=42, freq="YS"),
    "56 days": pd.date_range("2001-01-03", periods=42, freq="56D"),
    "0:30:00": pd.to_timedelta(30 * np.arange(42), "min"),
}


def fitted(times, residual="ar1(t | 1)"):
    return jaxmle.lmm("y ~ 1", pd.DataFrame({"y": Y, "t": times[STEPS[:-2]]}), residual=residual).fit()


@pytest.mark.parametrize("step", CALENDARS)
def test_one_step_is_one_lag(step):
    times, numbered = CALENDARS[step], fitted(np.arange(42))
    fit = fitted(times)
    assert numbered.params["residual"]["rho"] < -0.3
    assert_allclose(fit.table()["estimate"], numbered.table()["estimate"], rtol=1e-7)
    assert_allclose(fit.predict(pd.DataFrame({"t": times[-2:]})), numbered.predict({"t": [40, 41]}), rtol=1e-7)
    assert f"one lag is {step}." in str(fit.summary())


def test_a_range_still_counts_days():
    times = CALENDARS["56 days"]
    table = {"y": np.cumsum(Y) + 0.2 * Y, "t": times[STEPS[:-2]], "k": STEPS[:-2]}
    ranges = [jaxmle.lmm("y ~ 1", table, residual=f"exp({t} | 1)").fit(reml=False).params["residual"] for t in "tk"]
    assert_allclose(ranges[0]["range"], 56 * ranges[1]["range"], rtol=1e-5)


def test_a_forecast_keeps_to_the_calendar():
    with pytest.raises(ValueError, match="steps of 3 months, and 2001-02-01 00:00:00 is not on one"):
        fitted(CALENDARS["3 months"]).predict({"t": pd.to_datetime(["2001-02-01"])})


def test_plots_read_dates_from_any_column():
    table = pd.DataFrame({"y": Y, "t": CALENDARS["1 month"][STEPS[:-2]], "k": STEPS[:-2]})
    fit = jaxmle.lmm("y ~ 1", table).fit()
    by_date, by_number = (plots.autocorrelation(fit, name).lines[-1].get_xydata() for name in "tk")
    assert_allclose(by_date, by_number)
    assert np.isfinite(plots.residuals(fit, "t").lines[-1].get_xydata()).all()
    axis = plots.smooths(jaxmle.lmm("y ~ s(t, k=4)", table).fit())[0].xaxis
    assert "2002" in axis.get_major_formatter().format_ticks(axis.get_majorticklocs())


@pytest.mark.parametrize(("zone", "clock"), [(None, ""), ("Asia/Tokyo", " 00:00+09:00")])
def test_a_formula_reads_text_beside_dates_as_a_date(zone, clock, tmp_path):
    k, start = np.arange(len(Y)), f"'2020-03-21{clock}'"
    table = pd.DataFrame({"y": Y, "t": pd.date_range("2020-03-01", periods=len(Y), tz=zone)})
    fit = jaxmle.lmm(f"y ~ I(t >= {start}) + pmax(t - {start}, 0) + I(t == {start})", table).fit()
    assert_allclose(fit.coef, np.linalg.lstsq(np.c_[k**0, k >= 20, (k - 20).clip(0), k == 20], Y)[0])
    fit.save(tmp_path / "fit.zip")
    assert_allclose(jaxmle.load(tmp_path / "fit.zip").predict(table), fit.fitted)
    assert_allclose(fit.means("t", at={"t": table["t"][[19, 20]]}).table()["estimate"], fit.fitted[[19, 20]])
    assert_allclose(fit.effects("t", data=table[25:])["estimate"], fit.coef.iloc[2])


@pytest.mark.parametrize(("date", "reason"), [("03/04/2020", "as year, month and day"), ("2020-03-04", "a time zone")])
def test_a_date_that_could_be_misread_is_refused(date, reason):
    table = pd.DataFrame({"y": Y, "t": pd.date_range("2020-03-01", periods=len(Y), tz="Asia/Tokyo")})
    with pytest.raises(ValueError, match=reason):
        jaxmle.lmm(f"y ~ I(t > '{date}')", table.convert_dtypes(dtype_backend="pyarrow"))
