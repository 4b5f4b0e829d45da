import os

import pytest


def pytest_itemcollected(item):
    # One test may play a whole sweep. Each boot in it has a shorter bound of its own.
    item.add_marker(pytest.mark.timeout(3600))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        settings = {name: value for name, value in os.environ.items() if name.startswith("CRASH_")}
        settings.setdefault("CRASH_SEED", item.module.SEED)
        variables = " ".join(f"{name}={value}" for name, value in settings.items())
        report.sections.append(("to replay", f"{variables} make test-crash ARGS='-k {item.callspec.id}'"))
    return report
