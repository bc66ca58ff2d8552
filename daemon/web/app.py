"""The Flask application: top-level routes, authorization and error responses."""

from importlib.metadata import version
from pathlib import Path

import structlog
from flask import Blueprint, Flask, Response, g, request, send_from_directory
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.exceptions import HTTPException

from midwatch import charts
from midwatch.daemon.web.access import AccessPolicy, get_current_user
from midwatch.daemon.web.routes import (
    active,
    advisories,
    audit,
    episodes,
    models,
    report,
    shelves,
    similar,
    status,
    telemetry,
)
from midwatch.daemon.web.routes.common import MAX_BODY_BYTES, MAX_BULK_BODY_BYTES, PROXY_KEY
from midwatch.daemon.web.serialization import make_json_response
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.engine.errors import InputError

_RESOURCES = (
    active,
    advisories,
    audit,
    episodes,
    models,
    report,
    shelves,
    similar,
    status,
    telemetry,
)
_PUBLIC_ENDPOINTS = ("page", "static", "chart_component", "chart_library", "health")
log = structlog.get_logger()


def build_app(proxy: ServiceProxy, access: AccessPolicy) -> Flask:
    app = Flask(__name__, static_folder="page", static_url_path="/page")
    app.extensions[PROXY_KEY] = proxy
    api = Blueprint("api", __name__, url_prefix="/api")
    for resource in _RESOURCES:
        api.register_blueprint(resource.blueprint)
    app.register_blueprint(api)

    index_html = (Path(app.root_path) / "page" / "index.html").read_bytes()

    @app.get("/", endpoint="page")
    def get_page() -> Response:
        # The page contains no data. Without the token it shows only the sign-in form.
        response = Response(index_html, mimetype="text/html")
        return response if access.can_read(request) else _set_unauthorized(response)

    @app.get("/page/charts/<any('chart.js', 'chart.css'):name>", endpoint="chart_component")
    def get_chart_component(name: str) -> Response:
        return send_from_directory(charts.COMPONENT_DIRECTORY, name)

    @app.get("/page/charts/plotly.js", endpoint="chart_library")
    def get_chart_library() -> Response:
        response = Response(mimetype="text/javascript", headers={"Cache-Control": "no-cache"})
        response.set_etag(etag := version("plotly"))
        if request.if_none_match.contains_weak(etag):
            response.status_code = 304
        else:
            response.set_data(charts.read_library_script())
        return response

    @app.get("/healthz", endpoint="health")
    def get_health() -> Response:
        health = proxy.get_health()
        lines = ["ok" if health.ok else "unhealthy"]
        if access.can_read(request):
            lines += [f"{problem.kind}: {problem.text}" for problem in health.problems]
        return Response("\n".join(lines) + "\n", 200 if health.ok else 503, mimetype="text/plain")

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(proxy.render_metrics(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/api/token", endpoint="token")
    def confirm_token() -> Response:
        return make_json_response({"valid": True} | get_current_user()._asdict())

    @app.before_request
    def limit_body_size() -> Response | None:
        is_bulk = ".bulk_" in (request.endpoint or "")
        request.max_content_length = max_bytes = MAX_BULK_BODY_BYTES if is_bulk else MAX_BODY_BYTES
        if (request.content_length or 0) > max_bytes:
            return Response(f"the body is over {max_bytes:,} bytes\n", 413, mimetype="text/plain")
        return None

    @app.before_request
    def authorize_request() -> Response | None:
        if request.endpoint in _PUBLIC_ENDPOINTS or request.method == "OPTIONS":
            return None
        g.user = user = access.identify_user(request)
        is_read = request.method in ("GET", "HEAD")
        if user.role == "viewer" and not is_read:
            error = f"{user.name} is a viewer; only an operator can make changes"
            return make_json_response({"error": error}, 403)
        if user.role or (is_read and request.endpoint != "token" and access.can_read(request)):
            return None
        has_token = "Authorization" in request.headers
        reason = "that is not this daemon's token" if has_token else "this needs the daemon's token"
        return _set_unauthorized(make_json_response({"error": reason}))

    app.after_request(lambda response: access.add_security_headers(request, response))
    app.register_error_handler(Exception, _handle_error)
    return app


def _set_unauthorized(response: Response) -> Response:
    response.status_code = 401
    response.headers["WWW-Authenticate"] = 'Bearer realm="midwatch"'
    return response


def _handle_error(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return make_json_response({"error": error.description}, error.code or 500)
    if isinstance(error, InputError):
        return make_json_response({"error": str(error)}, 400)
    if isinstance(error, TimeoutError):
        return make_json_response({"error": str(error) or "the request timed out"}, 503)
    log.error("an HTTP request failed", route=request.endpoint, exc_info=error)
    return make_json_response({"error": "internal error; see the daemon's log"}, 500)
