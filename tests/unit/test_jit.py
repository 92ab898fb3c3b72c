"""Compiling a kernel."""

from pathlib import Path

from numba.core.caching import IndexDataCacheFile

from weproxy.kernels.jit import kernel


def test_a_kernel_runs_though_its_code_cannot_be_saved(monkeypatch):
    def double(number):
        return 2 * number

    attempts = []
    monkeypatch.setattr(IndexDataCacheFile, "save", lambda *_: (attempts.append(1), Path("/dev/full").write_text("x")))
    assert kernel(double)(21) == 42
    assert attempts
