"""Programs that some tests need and a developer may lack."""

import os

import pytest


def require(is_present, what):
    """Skip the test without `what`. In CI fail instead, as a skip there would go unnoticed."""
    if is_present:
        return
    if "CI" in os.environ:
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}")
