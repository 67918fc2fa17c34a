"""Who may ask the dashboard, and what it makes of bad requests."""

import http.client
import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support.browser import start_dashboard
from support.lab import Lab, kernelfarm
from support.simulated_agents import simulated_agents

FIXTURES = Path(__file__).parents[1] / "fixtures"
DRAIN = json.dumps({"verb": "drain", "name": "a", "reason": ""})
AS_JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab, simulated_agents(lab, {"a": "cpu"}):
        db = shutil.copy(FIXTURES / "database-1.db", lab.folder)
        lab.url = urlsplit(start_dashboard(lab, "--tracker", lab.address, "--db", db))
        yield lab


def ask(lab, path, body=None, **headers):
    """A path that does not begin with a slash comes after the secret."""
    connection = http.client.HTTPConnection(lab.url.netloc)
    connection.request(
        "POST" if body else "GET", path if path[:1] == "/" else lab.url.path + path, body, headers
    )
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def test_only_the_secret_on_loopback_from_the_page_itself_gets_in(lab):
    for path in ("/", "/static/page.js", f"{lab.url.path[:-2]}/", "/%ff/"):
        assert ask(lab, path)[0] == 403
    assert ask(lab, "", host="rebound.invalid")[0] == 403
    for origin in ("http://other.invalid", "http://127.0.0.1:1", "null"):
        assert ask(lab, "actions", DRAIN, origin=origin, **AS_JSON)[0] == 403
    assert ask(lab, "actions", DRAIN, **{"content-type": "text/plain"})[0] == 400
    assert not lab.device("a").draining
    assert ask(lab, "", host="localhost:8000")[0] == 200
    assert ask(lab, "actions", DRAIN, origin=f"http://{lab.url.netloc}", **AS_JSON)[0] == 200
    assert lab.device("a").draining


def test_bad_requests_are_explained(lab):
    for body, message in [
        ("{", "must be JSON"),
        ('{"verb": "explode"}', "not an action"),
        ('{"verb": "drain", "name": 3, "reason": ""}', "name"),
        ('{"verb": "release", "name": "a", "request": null, "reason": ""}', "nobody holds a"),
        (" " * 20_000, "at most"),
    ]:
        status, text = ask(lab, "actions", body, **AS_JSON)
        assert (status, message in text) == (400, True), text
    for path in ("tasks/99", f"records/{10**30}", "static/../server.py"):
        assert ask(lab, path)[0] == 404
    assert "Traceback" not in lab.log("dashboard")


def test_every_view_of_a_record_of_the_first_format_is_shown(lab):
    for path, text in [
        ("records", "matmul"),
        ("tasks/1?order=age&page=x", "records/4"),
        ("records/1?as=trace", "s.split"),
        ("records/1?as=ll", "define "),
        ("records/1?as=asm", ".text"),
    ]:
        status, page = ask(lab, path)
        assert (status, text in page) == (200, True), path


@pytest.mark.slow
def test_it_refuses_to_start_off_loopback_or_with_nothing_to_show(lab, tmp_path):
    for options, message in [
        (["--tracker", lab.address, "--listen", "0.0.0.0:0"], "only on loopback"),
        (["--db", tmp_path / "absent.db"], "there is no database"),
        ([], "give --tracker"),
    ]:
        result = kernelfarm("dashboard", *options)
        assert (bool(result.returncode), message in result.stderr) == (True, True), result.stderr
