"""Loading certificates."""

import os
import ssl

import pytest
import trustme

from weproxy.errors import UserError
from weproxy.server.tls import OwnCertificate, PemFiles


def test_a_certificate_loads_from_memory_without_linuxs_memfd(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    issued, path, files = trustme.CA().issue_cert("localhost"), tmp_path / "proxy.pem", PemFiles()
    issued.private_key_and_cert_chain_pem.write_to_path(path)
    files.read(str(path))
    path.unlink()
    expected = ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())
    assert OwnCertificate.read(path, None, files).encoded == expected


def test_a_key_of_another_certificate_is_named_as_the_cause(tmp_path):
    authority, certificate, key = trustme.CA(), tmp_path / "proxy.crt", tmp_path / "proxy.key"
    authority.issue_cert("localhost").cert_chain_pems[0].write_to_path(certificate)
    authority.issue_cert("localhost").private_key_pem.write_to_path(key)
    with pytest.raises(UserError, match=r"key does not match|key values mismatch"):
        OwnCertificate.read(certificate, key, PemFiles())
