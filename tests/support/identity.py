"""An OpenID Connect provider that others wrote, `oidc-provider-mock`, with a log and a switch in front of it."""

import threading
from contextlib import contextmanager
from functools import cached_property

import flask
import oidc_provider_mock
from joserfc import jwt
from joserfc.jwk import RSAKey
from werkzeug.serving import make_server

from retinue import Principal
from retinue_registry.common.system import now

CLIENT_ID, CLIENT_SECRET, AUDIENCE = "console", "the-client-secret", "https://retinue.example/api"


def staff(claims):
    if claims["email"].endswith("@example.com"):
        return Principal(name=claims["email"], role="operator", groups=["managers"])
    return None


class Identity:
    def __init__(self):
        self.is_down = False
        self.requests = []
        self.issued = []
        self.changed_claims = {}
        """What to change in the ID tokens that the provider issues."""
        self.changed_metadata = {}
        self._app = oidc_provider_mock.app(require_nonce=True)
        self._app.before_request(self._before)
        self._app.after_request(self._after)
        with self._app.test_request_context():
            self._app.preprocess_request()
            self._storage = flask.g.oidc_provider_mock_storage

    @contextmanager
    def serving(self, host="127.0.0.1"):
        server = make_server(host, 0, self._app, threaded=True)
        self.url = f"http://{host}:{server.server_port}"
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        try:
            yield self
        finally:
            server.shutdown()
            thread.join()

    def add_to(self, app, principal=staff, audience=AUDIENCE):
        app.add_oidc(self.url, CLIENT_ID, CLIENT_SECRET, principal=principal, audience=audience)

    def rotate_key(self):
        self._storage.jwk = type(self._storage.jwk).generate_key(is_private=True)
        vars(self).pop("_key", None)

    def access_token(self, email="ann@example.com", header=None, **changed):
        """The provider's own access tokens are opaque, so sign one as RFC 9068 describes, with the provider's key."""
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": email, "email": email, "exp": int(now().timestamp()) + 3600}
        return self._signed(claims | changed, {"typ": "at+jwt", **(header or {})})

    def count(self, path):
        return sum(asked == path for asked, _ in self.requests)

    @cached_property
    def _key(self):
        return RSAKey.import_key(self._storage.jwk.as_dict(is_private=True))

    def _signed(self, claims, header):
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": "RS256", "kid": self._key.kid, **header}, given, self._key)

    def _before(self):
        self.requests.append((flask.request.path, flask.request.values.to_dict()))
        return ("Down.", 503) if self.is_down else None

    def _after(self, response):
        if response.is_json and "id_token" in (tokens := response.json):
            if self.changed_claims:
                claims = jwt.decode(tokens["id_token"], self._key).claims
                tokens["id_token"] = self._signed(claims | self.changed_claims, {})
                response.data = flask.json.dumps(tokens)
            self.issued += [value for name, value in tokens.items() if name.endswith("_token")]
        elif response.is_json and "issuer" in response.json:
            response.data = flask.json.dumps(response.json | self.changed_metadata)
        return response
