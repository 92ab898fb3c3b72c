"""Loading certificates."""

import os
import ssl

import trustme

from weproxy.server.tls import OwnCertificate, PemFiles


def test_a_certificate_loads_from_memory_without_linuxs_memfd(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    issued, path, files = trustme.CA().issue_cert("localhost"), tmp_path / "proxy.pem", PemFiles()
    issued.private_key_and_cert_chain_pem.write_to_path(path)
    files.read(str(path))
    path.unlink()
    expected = ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())
    assert OwnCertificate.read(path, None, files).encoded == expected
