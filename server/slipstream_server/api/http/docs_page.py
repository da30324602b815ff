"""The page at /docs. People type the API key into it, so it runs only code that we have named."""

import base64
import hashlib

from starlette.responses import HTMLResponse

# To move to another version, take each file from `npm pack swagger-ui-dist@VERSION`, and hash it
# with `openssl dgst -sha384 -binary FILE | base64`.
_FOLDER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_SCRIPT = f"{_FOLDER}/swagger-ui-bundle.js"
_SCRIPT_HASH = "sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"
_STYLE = f"{_FOLDER}/swagger-ui.css"
_STYLE_HASH = "sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc"

_START = """SwaggerUIBundle({
  url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true, tryItOutEnabled: true,
  validatorUrl: null,
})"""
_START_HASH = base64.b64encode(hashlib.sha256(_START.encode()).digest()).decode()

_PAGE = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Slipstream</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="{_STYLE}" integrity="{_STYLE_HASH}" crossorigin="anonymous">
</head>
<body>
<div id="swagger-ui"></div>
<script src="{_SCRIPT}" integrity="{_SCRIPT_HASH}" crossorigin="anonymous"></script>
<script>{_START}</script>
</body>
</html>
"""
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src {_SCRIPT} 'sha256-{_START_HASH}'; "
        f"style-src {_STYLE} 'unsafe-inline'; img-src data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
}


def docs_page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers=_HEADERS)
