"""Builds an `Agent` from the options of `check` and `send`, and extracts their secrets."""

import base64
import os
import re
import ssl
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus

from ...agent.config import Agent
from .console import Console

HEADERS_VARIABLE = "A2A_RECEIVER_HEADERS"
_HEADER_PATTERN = re.compile(r"([\w-]+):(.*)", re.ASCII)


def build_agent(arguments: Namespace, console: Console) -> Agent:
    """Return the `Agent` that `arguments` describe, and add its secrets to `console`."""
    headers = _parse_headers(
        [os.environ.get(HEADERS_VARIABLE, ""), *map(_read_header_option, arguments.header)]
    )
    for secret in (*_extract_query_secrets(arguments.url), *_extract_header_secrets(headers)):
        console.add_secrets([secret, unquote(secret), unquote_plus(secret), quote(secret, safe="")])
    return Agent(
        arguments.url,
        headers=headers,
        extensions=arguments.extension,
        ssl_context=_create_ssl_context(arguments),
    )


def _read_header_option(option: str) -> str:
    if not option.startswith("@"):
        return option
    try:
        return Path(option[1:]).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the header file {option[1:]}: {error.strerror}") from None


def _parse_headers(texts: list[str]) -> dict[str, str]:
    """Parse one header per line of `texts`. A header overrides an earlier one of the same name."""
    headers = {}
    for line in filter(None, map(str.strip, "\n".join(texts).splitlines())):
        if not (header := _HEADER_PATTERN.fullmatch(line)):
            # The message omits `line`, which may contain a secret.
            raise ValueError('a header must have the format "Name: value", one per line')
        headers[header[1].title()] = header[2].strip()
    return headers


def _extract_query_secrets(url: str) -> Iterator[str]:
    for pair in url.partition("#")[0].partition("?")[2].split("&"):
        yield pair.partition("=")[2] or pair


def _extract_header_secrets(headers: dict[str, str]) -> Iterator[str]:
    """Yield each value of `headers`, and the substrings that an agent might echo separately."""
    for value in headers.values():
        scheme, _, token = value.partition(" ")
        yield from (value, token.strip())
        yield from re.findall(r'=\s*"?([^\s;,"=]+)', value)
        if scheme.lower() == "basic":
            with suppress(ValueError):
                yield base64.b64decode(token).decode().partition(":")[2]


def _create_ssl_context(arguments: Namespace) -> ssl.SSLContext | None:
    if not (arguments.cacert or arguments.cert):
        return None
    try:
        context = ssl.create_default_context(cafile=arguments.cacert)
        if arguments.cert:
            context.load_cert_chain(arguments.cert)
    except OSError as error:
        raise ValueError(f"--cacert or --cert cannot be loaded: {error}") from None
    return context
