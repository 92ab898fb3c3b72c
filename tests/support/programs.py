"""Programs that some tests need and a developer may lack."""

import os
import re

import pytest


def require(is_present, what):
    """Skip the test without `what`. In CI fail instead, as a skip there would go unnoticed."""
    if is_present:
        return
    if "CI" in os.environ:
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}")


def skip_if_pgvector_lacks(client, sql):
    """The oldest server comes with a pgvector before 0.7."""
    if re.search("halfvec|sparsevec|subvector|binary_quantize", sql) and client.value(
        "SELECT to_regtype('halfvec') IS NULL"
    ):
        pytest.skip("needs pgvector 0.7")
