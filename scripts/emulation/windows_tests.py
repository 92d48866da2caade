"""A plugin for pytest under Wine. It leaves out the tests that cannot run there."""

import pytest

# These need a package or a program that the Python under Wine is not given.
_NOT_COLLECTED = (
    "tests/project/test_bench.py",
    "tests/project/test_wheel.py",
    "tests/server/page",
    "tests/clients/test_agents_sdk.py",
    "tests/clients/test_langchain.py",
    "tests/clients/test_lm_eval.py",
    "tests/clients/test_router.py",
)
# By the name of the test.
_SKIPPED = {
    "test_a_build_with_no_compiler_installs_serves_and_says_why_once": "there is no CMake",
    "test_our_view_of_ggml_is_the_pinned_versions_own": "there is no compiler",
    "test_every_set_compiled_with_warnings_as_errors": "only AVX2's kernels are built",
    "test_the_estimate_is_within_a_tenth_of_a_real_load": "a process holds Wine's own memory too",
}


def pytest_ignore_collect(collection_path, config):
    if any(collection_path == config.rootpath / name for name in _NOT_COLLECTED):
        return True
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := _SKIPPED.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=f"Under Wine, {reason}"))
