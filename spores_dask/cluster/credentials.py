"""The certificates by which the processes of one cluster know each other."""

import datetime
import os
import ssl
from typing import NamedTuple, NoReturn

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

_PEM = serialization.Encoding.PEM
_YEAR = datetime.timedelta(days=365)


class Credentials(NamedTuple):
    """What one process needs for TLS. Each field is PEM text, or the path of a PEM file."""

    authority: str
    certificate: str
    key: str


def security_of(credentials: Credentials | None) -> Security:
    """One certificate serves in every role, since a task may act as a client."""
    if credentials is None:
        return Security(require_encryption=False)
    options = {"tls_ca_file": credentials.authority}
    for role in ("client", "scheduler", "worker"):
        options |= {f"tls_{role}_cert": credentials.certificate, f"tls_{role}_key": credentials.key}
    return Security(require_encryption=True, **options)


def check_credentials(credentials: Credentials, source: str) -> None:
    """Raises what would otherwise look like a scheduler that does not answer. `source` is what named them."""
    paths = [field for field in credentials if "\n" not in field]  # which is how Dask tells a path from PEM text
    for path in paths:
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            raise FileNotFoundError(f"{source} names {path}, which is not a file that can be read")

    def refuse_passphrase() -> NoReturn:
        raise ValueError(
            f"{source} names the key {credentials.key}, which needs a passphrase that workers cannot ask for. "
            "`openssl pkey -in KEY -out NEW` writes a copy without one."
        )

    try:
        if credentials.key in paths:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_cert_chain(credentials.certificate, credentials.key, password=refuse_passphrase)
        security_of(credentials).get_listen_args("scheduler")
    except ssl.SSLError as error:
        wanted = "the PEM files" if paths else "the undamaged PEM text"
        raise ValueError(f"{source} must give {wanted} of an authority, a certificate and its key: {error}") from None


def new_key_pair() -> tuple[str, str]:
    """Returns a private key and its public key, as PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()


class Authority:
    """The certificate authority of one cluster. Its key exists only in this process's memory.

    `Security.temporary` would have all hosts share one key, and fails on a host whose clock is behind ours.
    """

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=spores-dask authority")
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        self.certificate = self._sign(self._name, self._key.public_key(), x509.BasicConstraints(True, 0), usage)

    def certify(self, public_key: str) -> str:
        key = serialization.load_pem_public_key(public_key.encode())
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise ValueError("The public key is not one of ours")
        return self._sign(x509.Name.from_rfc4514_string("CN=spores-dask"), key, x509.BasicConstraints(False, None))

    def new_credentials(self) -> Credentials:
        private_key, public_key = new_key_pair()
        return Credentials(self.certificate, self.certify(public_key), private_key)

    def _sign(self, subject: x509.Name, key: ec.EllipticCurvePublicKey, *limits: x509.ExtensionType) -> str:
        now = datetime.datetime.now(datetime.UTC)
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _YEAR)
            .not_valid_after(now + 10 * _YEAR)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        for limit in limits:
            builder = builder.add_extension(limit, critical=True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()
