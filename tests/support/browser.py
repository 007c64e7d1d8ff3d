"""Headless Chromium, for tests of what a page shows."""

import contextlib
import shutil

import pytest


@contextlib.contextmanager
def browser_page(width=1600, height=1000):
    """Yield a playwright page, or skip the test where there is no Chromium."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("needs Chromium on PATH (apt-get install chromium)")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        with contextlib.closing(browser):
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(90_000)
            yield page
