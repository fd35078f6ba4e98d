"""Every example runs, and prints its key figures."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXPECTED = {
    "clinical_trial": r"2m BtheB - TAU +-3\.959 +1\.706 +94\.2",
    "crash_helmet": r"dispersion:s\(times\) +7\.02",
    "disease_map": r"off by 0\.54\nsmoothed: off by 0\.10\n76 areas",
    "doctor_visits": r"(?s)joint +73\.25 .*0 +4\.4206",
    "garch": r"persistence +0\.9591\d+ +0\.0277",
    "gene_counts": r"Of 1,960 genes tested, 157 have .*\n5 of those",
    "genome_scan": r"squares: 74 markers .*\n.*kinship: 3 markers .* \[700, 2300, 4100\]",
    "heritability": r"averages 0\.41, with a spread of 0\.08\nand a typical standard error of 0\.08",
    "hidden_markov": r"share\[0\] +0\.3416",
    "item_response": r"quadrature=15: discrimination 1\.536, loglik -5740\.89",
    "lifetimes": r"chi-square 19\.65, .*\nHazard ratio 0\.18",
    "meta_analysis": r"(?s)Latitude +-0\.02910\d +0\.00820.*explains 76%",
    "parquet_stream": r"age +-0\.01986\d+ +0\.0002028",
    "pharmacokinetics": r"half-life at low levels +2\.127",
    "pictures": r"mu +4\.3783\d+ +5\.4216",
    "poisson_state_space": r"peaked in 1887, at 6\.6 a year",
    "posterior": r"(?s) 0 of them divergent.*half-effect dose +1\.9",
    "quickstart": "mean 4.9\nvariance by ML 0.30333, by REML 0.364",
    "reml_contrasts": r"differ by 4\.389314 = .* = 4\.389314",
    "road_deaths": r"(?s)fell by 26% \(95% profile interval -1% to 44%.*42 ± 22 lives.*year +4\d +6\d +8\d",
    "school_growth": r"0 +-1\.7107\d+ +-3\.5924",
    "sea_levels": r"0\.99 +4\.6884\d+ +0\.1588",
    "template_fit": r"(?s)from the profile: 1\.28.*from toys: 1\.3",
    "theophylline": r"half-life in hours +8\.104",
    "variance_bias": r"ML averages 3\.(18|19|20|21).*\nREML averages (3\.9[89]|4\.0[01])",
    "variety_trial": r"(?s)fa2 +931\.2.*correlate by 0\.71",
}
OPTIONAL = {"posterior": ("blackjax", "equinox")}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, tmp_path, monkeypatch):
    for module in OPTIONAL.get(path.stem, ()):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXPECTED[path.stem], capsys.readouterr().out)
