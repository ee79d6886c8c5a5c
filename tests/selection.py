"""A pytest plugin that chooses the tests: the quick ones, `--all`, or the `--remaining` ones."""

import pytest

PASSED = "cnnviz/passed"  # in pytest's cache


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--remaining",
        action="store_true",
        help="run all tests but those that the last run passed, and fail if one is skipped",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--remaining"):
        left_out = set(config.cache.get(PASSED, []))
    elif config.getoption("--all"):
        return
    else:
        left_out = {item.nodeid for item in items if item.get_closest_marker("slow")}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workerinput") or not hasattr(config, "cache"):
        return
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if not config.getoption("--remaining"):
        config.cache.set(PASSED, [report.nodeid for report in terminal.stats.get("passed", [])])
        return
    for report in terminal.stats.get("skipped", []):
        if "hardware" not in getattr(report, "keywords", ()):
            terminal.write_line(f"\n--remaining may not skip {report.nodeid}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
