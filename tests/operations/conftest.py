import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
expect.set_options(timeout=PATIENCE_MS)


# Not for the whole session: while Playwright runs, its event loop is in the way of async tests.
@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic", *FAKE_MICROPHONE]
        )


@pytest.fixture
def page(browser):
    """In every test, the page must raise no error, break no policy, call only its server, and keep keys out of URLs."""
    urls, problems = [], []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        yield page
    assert not [each for each in problems if "Failed to load resource" not in each]  # any 4xx logs that
    origin = urls[0].removesuffix("ui")
    assert all(url.removeprefix("blob:").startswith(origin) and "secret" not in url for url in urls)
