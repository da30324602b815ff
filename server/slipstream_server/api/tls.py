"""The certificate that both ports present."""

import ssl
from pathlib import Path
from typing import NoReturn

from slipstream_engine.errors import SetupError
from slipstream_server.config.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        if options.ssl_keyfile:
            raise SetupError("--ssl-keyfile needs --ssl-certfile")
        return None
    key_file = options.ssl_keyfile or options.ssl_certfile

    def no_password() -> NoReturn:  # Without this, OpenSSL would prompt on the terminal.
        raise SetupError(f"the key in {key_file} is encrypted; give one without a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.ssl_certfile, key_file, no_password)
    except OSError as error:
        mismatched = getattr(error, "reason", None) == "KEY_VALUES_MISMATCH"
        fault = "the key is another certificate's" if mismatched else "they must be readable PEM"
        raise SetupError(
            f"cannot use the certificate in {options.ssl_certfile} with the key in {key_file}: "
            f"{fault} ({error.strerror})"
        ) from error
    return context


def read_key_and_chain(options: ServerOptions) -> tuple[bytes, bytes] | None:
    """Both in PEM, as gRPC takes them."""
    if not (tls_context(options) and options.ssl_certfile):
        return None
    files = (options.ssl_keyfile or options.ssl_certfile, options.ssl_certfile)
    key, chain = (Path(file).read_bytes().removeprefix(b"\xef\xbb\xbf") for file in files)
    return key, chain
