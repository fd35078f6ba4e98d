"""Force a way of running: `--tier NAME` for all the tests, and the fixture `tier` for some."""

import pytest

# The prices of compiling an evaluation, and Newton's whole loop or a regression's whole objective.
TIERS = {"numpy": (10**18, 10**18), "xla": (-1, 10**18), "loop": (-1, 0)}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=list(TIERS))


@pytest.fixture(autouse=True)
def tier(request, monkeypatch):
    if name := getattr(request, "param", request.config.getoption("--tier")):
        monkeypatch.setattr("jaxmle.tracing.kernel.COMPILING", TIERS[name][0])
        monkeypatch.setattr("jaxmle.tracing.kernel.COMPILING_EACH", 0)
        monkeypatch.setattr("jaxmle.running.blocks.COMPILING_LOOP", TIERS[name][1])
        monkeypatch.setattr("jaxmle.regression.running.COMPILING_OBJECTIVE", TIERS[name][1])
    return name


def pytest_generate_tests(metafunc):
    """The verdict's tests run on each tier. Only a batch has a loop to compile."""
    if metafunc.module.__name__ in ("test_verdict", "test_fit_many") and not metafunc.config.getoption("--tier"):
        is_batch = "fit_many" in metafunc.function.__code__.co_names or metafunc.module.__name__ == "test_fit_many"
        metafunc.parametrize("tier", list(TIERS)[: 2 + is_batch], indirect=True)
