"""Keys and certificates, by way of `cryptography`. Only secured clusters import this."""

import functools
import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from stower.common.errors import StowerError
from stower.common.trust.identity import Identity, Role

# A certificate is valid from this long before it was issued, to allow for slow clocks.
SKEW_SECONDS = 300
_FORMAT = "Stower 1"
_FIXED = "not renewable"


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())


def derive_secret(key: bytes, purpose: bytes) -> bytes:
    """Return 32 bytes that only the holders of a private key can compute."""
    number = _private(key).private_numbers().private_value
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(number.to_bytes(32))


def public_key_of(key_or_certificate: bytes) -> bytes:
    if b"PRIVATE KEY" in key_or_certificate[:40]:
        public = _private(key_or_certificate).public_key()
        return public.public_bytes(forms.Encoding.DER, forms.PublicFormat.SubjectPublicKeyInfo)
    found = _certificate(key_or_certificate).public_key()
    return found.public_bytes(forms.Encoding.DER, forms.PublicFormat.SubjectPublicKeyInfo)


def sign_authority(key: bytes, name: str, now: float, expires: float) -> bytes:
    private = _private(key)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    builder = _builder(subject, subject, private.public_key(), now, expires, authority=True)
    return builder.sign(private, hashes.SHA256()).public_bytes(forms.Encoding.PEM)


def sign(
    authority: bytes, key: bytes, identity: Identity, public_key: bytes, hosts: Sequence[str]
) -> bytes:
    """Issue a certificate. With `hosts`, it is also a server's certificate for those names."""
    try:
        public = forms.load_der_public_key(public_key)
    except (ValueError, UnsupportedAlgorithm):
        public = None
    if not isinstance(public, ec.EllipticCurvePublicKey) or public.curve.name != "secp256r1":
        raise StowerError("the key is not one on the curve P-256")
    facts = {
        NameOID.ORGANIZATION_NAME: _FORMAT,
        NameOID.ORGANIZATIONAL_UNIT_NAME: identity.role.value,
        NameOID.COMMON_NAME: identity.name,
        NameOID.SERIAL_NUMBER: f"{identity.since:.3f}",
        NameOID.TITLE: "" if identity.renewable else _FIXED,
    }
    subject = x509.Name([x509.NameAttribute(oid, text) for oid, text in facts.items() if text])
    private = _private(key)
    issuer = _certificate(authority).subject
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
    if hosts:
        uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
    builder = (
        _builder(subject, issuer, public, identity.issued, identity.expires, authority=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(private.public_key()), critical=False
        )
    )
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
    return builder.sign(private, hashes.SHA256()).public_bytes(forms.Encoding.PEM)


@functools.lru_cache(1024)
def identity_in(certificate: bytes) -> Identity:
    """Read a certificate's identity. The signature is not checked, since TLS has done that."""
    found = _certificate(certificate)
    facts = {each.oid: str(each.value) for each in found.subject}
    try:
        if facts[NameOID.ORGANIZATION_NAME] != _FORMAT:
            raise ValueError
        uses = found.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        return Identity(
            Role(facts[NameOID.ORGANIZATIONAL_UNIT_NAME]),
            facts[NameOID.COMMON_NAME],
            since=float(facts[NameOID.SERIAL_NUMBER]),
            issued=found.not_valid_before_utc.timestamp() + SKEW_SECONDS,
            expires=found.not_valid_after_utc.timestamp(),
            renewable=facts.get(NameOID.TITLE) != _FIXED,
            serves=ExtendedKeyUsageOID.SERVER_AUTH in uses,
            issuer=_common_name(found.issuer),
        )
    except (KeyError, ValueError, x509.ExtensionNotFound):
        raise StowerError("the certificate names no role that this Stower knows") from None


def subject_of(certificate: bytes) -> str:
    return _common_name(_certificate(certificate).subject)


def cluster_of(authority: bytes) -> str:
    """Return the part of an authority's name that all its keys share."""
    return subject_of(authority).partition(",")[0]


def is_issued_by(certificate: bytes, authority: bytes) -> bool:
    try:
        _certificate(certificate).verify_directly_issued_by(_certificate(authority))
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def sign_data(key: bytes, data: bytes) -> bytes:
    return _private(key).sign(data, ec.ECDSA(hashes.SHA256()))


def is_signed_by(authority: bytes, data: bytes, signature: bytes) -> bool:
    public = _certificate(authority).public_key()
    assert isinstance(public, ec.EllipticCurvePublicKey)
    try:
        public.verify(signature, data, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def _common_name(name: x509.Name) -> str:
    return "".join(str(each.value) for each in name.get_attributes_for_oid(NameOID.COMMON_NAME))


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    public: ec.EllipticCurvePublicKey,
    issued: float,
    expires: float,
    authority: bool,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(True, False, False, False, False, authority, authority, False, False)
    return (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(issued - SKEW_SECONDS, UTC))
        .not_valid_after(datetime.fromtimestamp(expires, UTC))
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _certificate(data: bytes) -> x509.Certificate:
    try:
        if data.startswith(b"-----"):
            return x509.load_pem_x509_certificate(data)
        return x509.load_der_x509_certificate(data)
    except ValueError:
        raise StowerError("a certificate is damaged") from None


@functools.lru_cache(8)
def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        found = forms.load_pem_private_key(key, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        found = None
    if not isinstance(found, ec.EllipticCurvePrivateKey):
        raise StowerError("a key is damaged")
    return found
