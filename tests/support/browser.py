"""A dashboard, and a real browser that reaches nothing but loopback."""

import contextlib
import os
import shutil

from selenium import webdriver

from support.emulators import require
from support.lab import KERNELFARM

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
)


def start_dashboard(processes, *options):
    """Returns the URL that it prints."""
    url = processes.spawn(*KERNELFARM, "dashboard", *options, log="dashboard").stdout.readline().strip()
    assert url.startswith("http://127.0.0.1:"), processes.log("dashboard")
    return url


@contextlib.contextmanager
def chromium(folder):
    require("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    # As root, Chromium does not start with its sandbox.
    for flag in (*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    # Given the driver's path, Selenium does not look for one on the network.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser
