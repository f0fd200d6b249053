"""First contact with a server: its authority is checked against the pin before the token is sent."""

import hashlib
import http.client
import re
import ssl
from contextlib import closing
from urllib.parse import urlsplit

from labcore import protocol, transport
from labcore.installer import InstallError
from labcore.text import plain

LONGEST_CA_BYTES = 64 * 1024


def pinned_ca(server: str, pin: str) -> str:
    """The server's CA certificate as PEM, if its SHA-256 is `pin`."""
    wanted = re.sub(r"^sha-?256[:=]|[:\s]", "", pin.strip().lower())
    if not re.fullmatch("[0-9a-f]{64}", wanted):
        raise InstallError("--ca-sha256 must be 64 hexadecimal digits. Copy the whole line from add-host.")
    parts = urlsplit(server)
    if parts.scheme != "https":
        raise InstallError(
            "--ca-sha256 protects nothing over plain HTTP. Give the server's https:// address."
        )
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE  # The pin is the check.
    try:
        with closing(http.client.HTTPSConnection(parts.netloc, timeout=30, context=unchecked)) as connection:
            connection.request("GET", f"{parts.path}/ca.pem")
            body = connection.getresponse().read(LONGEST_CA_BYTES).decode("ascii", errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InstallError(
            f"Cannot reach {server} ({plain(str(error))}). Check the address, and that the server is running."
        ) from None
    try:
        # Only the first certificate is kept, so nothing unpinned can ride along behind it.
        der = ssl.PEM_cert_to_DER_cert(body.partition(ssl.PEM_FOOTER)[0].strip() + f"\n{ssl.PEM_FOOTER}")
    except ValueError:
        raise InstallError(
            f"{server} has no authority of its own at /ca.pem. If its certificate is a public one, "
            "leave out --ca-sha256."
        ) from None
    if hashlib.sha256(der).hexdigest() != wanted:
        raise InstallError(
            f"The authority at {server} is not the pinned one, so the token was not sent. "
            "Check the address, and copy the line from add-host again."
        )
    return ssl.DER_cert_to_PEM_cert(der)


def connect(server: str, token: str, ca: str, *, allow_http: bool) -> closing[transport.Connection]:
    return closing(
        transport.Connection(server, token, ca=ca, allow_http=allow_http, how_to_allow_http="--allow-http")
    )


def fetch_schedule(connection: transport.Connection) -> protocol.Schedule:
    answer = connection.request("GET", f"{protocol.SCHEDULE_PATH}?epoch=none&revision=0", timeout=60)
    if answer.status == 401:
        raise InstallError(
            "The server does not know this token. Run `labctl-server add-host NAME` there for a new line."
        )
    try:
        return protocol.decode(protocol.Schedule, answer.body)
    except protocol.ProtocolError:
        raise InstallError(f"{connection.url} did not send a schedule: {refusal(answer)}") from None


def refusal(answer: transport.Answer) -> str:
    if isinstance(answer.body, dict) and "message" in answer.body:
        return plain(str(answer.body["message"]))
    return f"it answered with status {answer.status}. Is that a labctl server's address?"
