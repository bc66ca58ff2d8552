"""Authorization of requests, and the security headers of responses.

A token is accepted only in the Authorization header. Browsers never add that by themselves, as
they do a cookie, so another site cannot forge an authorized request. A proxy's login usually is a
cookie, so a change that it vouches for must be one that another site cannot send.
"""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from flask import Request, Response, g, has_request_context

from midwatch.charts import LIBRARY_STYLE_SOURCE
from midwatch.daemon.settings.schema import HttpSettings, Role
from midwatch.daemon.web.discovery import read_configured_token
from midwatch.engine.errors import InputError

PROXY_SECRET_HEADER = "X-Midwatch-Proxy-Secret"
_MAX_NAME_LENGTH = 200
_PROXY_HEADERS = (
    "Forwarded",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Real-IP",
    "Via",
    PROXY_SECRET_HEADER,
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'self'; style-src 'self' {LIBRARY_STYLE_SOURCE}; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class User(NamedTuple):
    role: Role | None = None  # None if the request has no valid credentials.
    name: str | None = None  # None for the shared token, whose holder types a name.
    identified_by: str | None = None  # personal_token or proxy.


def get_current_user() -> User:
    user: User = g.get("user", User()) if has_request_context() else User()
    return user


@dataclass(frozen=True, repr=False)
class TrustedProxy:
    secret: str
    user_header: str
    roles: Mapping[str, Role]
    default_role: Role

    def identify_user(self, request: Request) -> User | None:
        # WSGI decodes headers as Latin-1.
        header = request.headers.get(self.user_header, "").encode("latin-1")
        name = header.decode(errors="backslashreplace").strip()[:_MAX_NAME_LENGTH]
        if not (name and _is_equal(request.headers.get(PROXY_SECRET_HEADER, ""), self.secret)):
            return None
        # Another site can POST without a preflight request only with a form's content types.
        if request.method == "POST" and request.mimetype != "application/json":
            raise InputError("through the proxy, Content-Type must be application/json")
        return User(self.roles.get(name, self.default_role), name, "proxy")


@dataclass(frozen=True, repr=False)
class AccessPolicy:
    token: str
    listens_on_loopback: bool
    allowed_origins: frozenset[str]  # Other sites, such as Open MCT, that may call with a token.
    users_by_token: Mapping[str, User] = field(default_factory=dict)
    proxy: TrustedProxy | None = None

    def identify_user(self, request: Request) -> User:
        """The proxy takes precedence, so that its user cannot act under another name."""
        if self.proxy and (user := self.proxy.identify_user(request)):
            return user
        scheme, _, supplied_token = request.headers.get("Authorization", "").partition(" ")
        for token, user in {self.token: User("operator"), **self.users_by_token}.items():
            if _is_equal(supplied_token.strip(), token) and scheme.lower() == "bearer":
                return user
        return User()

    def can_read(self, request: Request) -> bool:
        is_local = self.listens_on_loopback and _is_local_request(request)
        return is_local or self.identify_user(request).role is not None

    def add_security_headers(self, request: Request, response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if (origin := request.headers.get("Origin", "")) in self.allowed_origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type"
            response.headers["Access-Control-Max-Age"] = "600"
        return response


def build_access_policy(http: HttpSettings, shared_token: str) -> AccessPolicy:
    """Read the secrets that `http` names. Raises InputError if one is invalid or repeated."""
    keys_by_secret = {shared_token: "the shared token"}

    def read_unique_secret(key: str, file: Path | None, credential: str | None) -> str:
        secret = read_configured_token(key, file, credential)
        if (other_key := keys_by_secret.setdefault(secret, key)) != key:
            raise InputError(f"{key} has the same secret as {other_key}")
        return secret

    users_by_token = {}
    for name, user in http.users.items():
        if user.token_file or user.token_credential:
            token = read_unique_secret(f"http.users.{name}", user.token_file, user.token_credential)
            users_by_token[token] = User(user.role, name, "personal_token")
    proxy = None
    if http.proxy:
        proxy = TrustedProxy(
            read_unique_secret("http.proxy", http.proxy.secret_file, http.proxy.secret_credential),
            http.proxy.user_header,
            {name: user.role for name, user in http.users.items()},
            http.proxy.default_role,
        )
    origins = frozenset(http.origins)
    return AccessPolicy(shared_token, is_loopback(http.host), origins, users_by_token, proxy)


def _is_equal(supplied: str, secret: str) -> bool:
    return hmac.compare_digest(supplied.encode(), secret.encode())


def _is_local_request(request: Request) -> bool:
    """Check Host and Origin too: a DNS rebinding site connects by loopback under its own name."""
    host = request.headers.get("Host", "")
    try:
        host_is_loopback = is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False
    own_origin = f"{request.scheme}://{host}"
    return (
        host_is_loopback
        and request.headers.get("Origin", own_origin) == own_origin
        and not any(header in request.headers for header in _PROXY_HEADERS)
    )
