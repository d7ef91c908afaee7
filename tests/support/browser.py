"""Headless Chromium. Name resolution is disabled, so neither it nor a page can reach another host."""

import json
import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

from tests.support.sandbox import wait_until

CHROMIUM_FLAGS = (
    "--headless --no-sandbox --disable-dev-shm-usage --disable-background-networking --no-proxy-server"
)


@contextmanager
def launch_chromium():
    os.environ["SE_OFFLINE"] = "true"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*CHROMIUM_FLAGS.split(), "--window-size=1180,1400", "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open_page(self, path, scheme="light"):
        """Load the report at `path`. Return the milliseconds until its first run was rendered."""
        self.driver.get("about:blank")
        # Discard the log entries of the previous page.
        self.drain_errors()
        self.drain_requests()
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(path.as_uri())
        return float(
            wait_until(lambda: self.evaluate_expression("document.querySelector('article').dataset.drawn"))
        )

    def evaluate_expression(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def get_texts(self, selector):
        return self.evaluate_expression(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)"
        )

    def drain_errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def drain_requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        request_events = [event for event in events if event["method"] == "Network.requestWillBeSent"]
        urls = [event["params"]["request"]["url"] for event in request_events]
        return [url for url in urls if not url.startswith("data:")]
