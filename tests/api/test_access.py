import pytest

from support.models import DISTIL
from support.servers import serving

ORIGIN = "https://app.example"
BODY = {"prompt": list(range(100, 150)), "max_tokens": 1}


@pytest.fixture(scope="module")
def keyed():
    with serving(DISTIL, "--api-key", "first-key,second-key", "--cors-origin", ORIGIN) as server:
        yield server
        assert "-key" not in server.banner + server.stderr()


def bearer(key):
    return {"authorization": f"Bearer {key}".encode()}


def test_every_route_but_health_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json", headers=bearer("first-key")).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/unknown"), ("get", "/health/../v1/models")]:
        for headers in ({}, bearer("first"), bearer(""), bearer("é"), {"host": "localhost/health?"}):
            headers = {name: value.strip() for name, value in headers.items()}
            assert keyed.http.request(method, path, headers=headers).json()["error"]["code"] == "invalid_api_key"
    assert keyed.http.get("/health").status_code == 200


def test_each_key_has_its_own_cache(keyed):
    replies = [
        keyed.http.post("/v1/completions", json=BODY, headers=bearer(f"{n}-key")) for n in ["first", "second"] * 2
    ]
    assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 49, 49]


def test_a_stored_response_belongs_to_its_key(keyed):
    made = keyed.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1}, headers=bearer("first-key"))
    path = f"/v1/responses/{made.json()['id']}"
    assert [keyed.http.get(path, headers=bearer(f"{n}-key")).status_code for n in ("first", "second")] == [200, 404]


def test_only_listed_origins_may_call(keyed):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    preflight = keyed.http.options("/v1/completions", headers=asks | {"origin": ORIGIN})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    for origin, status in [(ORIGIN, 200), (keyed.url, 200), ("https://other.example", 403), ("null", 403)]:
        assert keyed.http.get("/v1/models", headers=bearer("first-key") | {"origin": origin}).status_code == status


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:8000", 200), ("[::1]:8000", 200), ("127.0.0.1", 200), ("localhost.example", 403), ("other:80", 403)],
)
def test_with_no_key_only_local_names_are_served(gpt2, host, status):
    assert gpt2.http.get("/v1/models", headers={"host": host}).status_code == status
