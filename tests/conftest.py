"""Force a route: `--tier NAME` for all the tests, and the fixtures `tier` and `set_policy` for some."""

from contextlib import ExitStack

import pytest

from jaxmle.policy import using_policy

NEVER = 10**18
TIERS = {
    "numpy": {"program_cost": NEVER, "operation_cost": 0, "loop_cost": NEVER, "regression_cost": NEVER},
    "xla": {"program_cost": -1, "operation_cost": 0, "loop_cost": NEVER, "regression_cost": NEVER},
    "loop": {"program_cost": -1, "operation_cost": 0, "loop_cost": 0, "regression_cost": 0},
}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=list(TIERS))


@pytest.fixture
def set_policy():
    """`set_policy(field=value)` holds until the test ends."""
    with ExitStack() as changes:
        yield lambda **fields: changes.enter_context(using_policy(**fields))


@pytest.fixture(autouse=True)
def tier(request, set_policy):
    if name := getattr(request, "param", request.config.getoption("--tier")):
        set_policy(**TIERS[name])
    return name


def pytest_generate_tests(metafunc):
    """The verdict's tests run on each tier. Only a batch has a loop to compile."""
    if metafunc.module.__name__ in ("test_verdict", "test_fit_many") and not metafunc.config.getoption("--tier"):
        is_batch = "fit_many" in metafunc.function.__code__.co_names or metafunc.module.__name__ == "test_fit_many"
        metafunc.parametrize("tier", list(TIERS)[: 2 + is_batch], indirect=True)
