"""A throwaway certificate authority, and a certificate from it for loopback."""

import trustme

from truedraft_cluster.config import Tls


def make_tls(folder):
    """Returns the server's `Tls`, and the path of the authority that clients must trust."""
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert("localhost", "127.0.0.1", "::1")
    tls, ca_path = Tls(folder / "certificate.pem", folder / "key.pem"), folder / "ca.pem"
    tls.certificate_chain.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
    issued.private_key_pem.write_to_path(tls.private_key)
    authority.cert_pem.write_to_path(ca_path)
    return tls, ca_path
