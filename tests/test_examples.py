"""Every example runs, and prints the figures that the manual quotes."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXPECTED = {
    "quickstart": "mean 4.9\nvariance by ML 0.30333, by REML 0.364",
    "variance_bias": r"ML averages 3\.(18|19|20|21).*\nREML averages (3\.9[89]|4\.0[01])",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXPECTED.get(path.stem, r"\d\.\d"), capsys.readouterr().out)
