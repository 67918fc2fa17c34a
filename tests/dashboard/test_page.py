"""The dashboard in Chromium, on a real tracker with TLS."""

import functools
import http.server
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm.rpc.client.roster import Progress, Roster
from kernelfarm.tracker.founding import found_lab
from selenium.webdriver import ActionChains, Keys
from support.browser import chromium, start_dashboard
from support.lab import Lab, eventually
from support.simulated_agents import simulated_agents

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    found_lab(folder / "lab", "lab.invalid:9190")
    devices = {"pi-1": "pi", "pi-2": "pi", MARKUP: "<b>odd</b>"}
    with Lab(folder, credentials=folder / "lab") as lab, simulated_agents(lab, devices):
        lab.url = dashboard(lab, "admin", "--db", shutil.copy(FIXTURES / "database-1.db", folder))
        yield lab


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page(lab, browser):
    page = Page(browser)
    page.open(lab.url)
    yield page
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def dashboard(lab, role, *options):
    credentials = lab.credentials / f"{role}.json"
    return start_dashboard(lab, "--tracker", lab.address, "--credentials", credentials, *options)


class Page:
    def __init__(self, browser):
        self.browser, self.script = browser, browser.execute_script

    def open(self, url):
        self.browser.get(url)
        self.shows("#link", "live")

    def text(self, selector):
        return self.script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def count(self, selector):
        return self.script("return document.querySelectorAll(arguments[0]).length", selector)

    def shows(self, selector, *texts):
        eventually(lambda: all(text in self.text(selector) for text in texts), 60)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, label):
        for _ in range(40):
            if self.script("return document.activeElement.ariaLabel ?? ''").startswith(label):
                return
            self.press(Keys.TAB)
        pytest.fail(f"the Tab key does not reach {label}")

    def overflows(self):
        return self.script(
            "return document.documentElement.scrollWidth > document.documentElement.clientWidth"
        )


def test_the_page_follows_the_lab_and_an_admin_steers_it_from_the_keyboard(lab, page):
    row = "[data-name=pi-1]"
    with lab.connect("client") as client, ThreadPoolExecutor(1) as threads:
        device = client.lease(name="pi-1")
        waiting = threads.submit(client.lease, name="pi-1")
        with closing(Roster(client, "pi", 0, lambda: Progress(MARKUP, 12, 0.00125))):
            page.shows("#tunes", f"{MARKUP} on pi", "12", "1.25 ms")
        page.shows(row, "leased", "client (", "token device")
        page.shows("#queue", "name pi-1")
        page.shows("#keys", "1 of 2")
        page.shows("#timeline", "pi-1", "client (")
        page.tab_to("Cancel request")
        page.press(Keys.ENTER, "no room", Keys.ENTER)
        with pytest.raises(kf.LeaseError, match="no room"):
            waiting.result()
        page.shows("#outcome", "Cancelled")
        page.tab_to("Drain pi-1")
        page.press(Keys.ENTER, MARKUP, Keys.ENTER)
        page.shows(row, "draining", MARKUP)
        page.shows("#outcome", "no more leases")
        page.tab_to("Release pi-1")
        page.press(Keys.ENTER, Keys.ESCAPE)
        device.zeros(1, "int32")
        page.press(Keys.ENTER, "it is stuck", Keys.ENTER)
        page.shows("#outcome", "Ended the lease")
        with pytest.raises(kf.DeviceLostError, match="it is stuck"):
            device.zeros(1, "int32")
    page.shows(row, "Resume")
    page.tab_to("Resume pi-1")
    page.press(Keys.SPACE, Keys.ENTER)
    page.shows(row, "idle")
    page.browser.find_element("css selector", "#latest summary").send_keys(Keys.ENTER)
    page.shows("#leases", "released by admin")
    assert page.count("main img, main b") == 0


def test_it_fits_a_narrow_window_and_loads_nothing_from_outside(lab, page):
    page.shows("#devices", MARKUP, "<b>odd</b>")
    narrow = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", narrow)
    for path in ("", "records", "tasks/1", "records/1?as=asm"):
        page.browser.get(lab.url + path)
        page.shows("main", "matmul" if path else "pi-2")
        assert not page.overflows(), path
        loaded = page.script("return performance.getEntriesByType('resource').map((each) => each.name)")
        assert loaded
        assert all(each.startswith(lab.url) for each in loaded)
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_records_are_browsed_down_to_the_assembly(page):
    for link, text in [
        ("Records", "Workloads"),
        ("matmul", "Fastest first"),
        ("1", "Record 1"),
        ("Assembly", ".text"),
    ]:
        page.browser.find_element("link text", link).send_keys(Keys.ENTER)
        page.shows("main", text)


def test_a_client_gets_no_buttons(lab, page):
    page.open(dashboard(lab, "client"))
    page.shows("#devices", "pi-2")
    assert "Drain" not in page.text("#devices")


def test_another_site_cannot_act_or_listen_even_with_the_secret(lab, page, tmp_path):
    (tmp_path / "index.html").write_text("<p>Another site")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    attempts = """
        const [url, body, done] = arguments;
        const socket = new WebSocket(url.replace("http", "ws") + "changes");
        const heard = new Promise((end) => {
            socket.onmessage = () => end(true);
            socket.onclose = () => end(false);
        });
        const headers = {"content-type": "application/json"};
        const post = (mode) => fetch(url + "actions", {method: "POST", mode, body, headers});
        Promise.allSettled([post("cors"), post("no-cors")]).then(() => heard).then(done);
    """
    action = json.dumps({"verb": "drain", "name": "pi-2", "reason": ""})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.browser.get(f"http://127.0.0.1:{site.server_port}/")
        assert page.browser.execute_async_script(attempts, lab.url, action) is False
        site.shutdown()
    assert not lab.device("pi-2").draining
    page.browser.get_log("browser")
    page.open(lab.url)
    assert page.browser.execute_async_script(attempts, lab.url, action) is True
    assert lab.device("pi-2").draining
    lab.client.drain("pi-2", resume=True)


def test_it_says_when_the_tracker_is_away_and_recovers_by_itself(lab, page):
    lab.tracker.kill()
    page.shows("#link", "tracker away")
    page.shows("#trouble", "keeps trying")
    lab.restart_tracker()
    page.shows("#link", "live")
    page.shows("[data-name=pi-1]", "idle")
    assert page.count("#trouble[hidden]") == 1


def test_among_a_thousand_devices_a_change_touches_only_its_own_row(lab, page):
    with simulated_agents(lab, {f"board-{number}": f"key-{number % 20}" for number in range(1000)}):
        eventually(lambda: page.count("#devices tbody .idle") == 1003, 60)
        page.script("""
            window.touched = new Set();
            const note = (change) => touched.add(change.target.closest("tr")?.dataset.name);
            new MutationObserver((changes) => changes.forEach(note)).observe(
                document.getElementById("devices"), {subtree: true, childList: true, attributes: true});
        """)
        with lab.client.lease(name="board-777"):
            eventually(lambda: page.count("[data-name=board-777] .leased"))
            assert page.script("return [...touched].filter(Boolean)") == ["board-777"]
            page.press("/", "leased")
            page.shows("#devices-note", "1 of 1003")
