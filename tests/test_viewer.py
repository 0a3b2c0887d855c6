"""docs/ifs-viewer.html in Chromium and Firefox, by mouse, touch and keyboard, compared with NumPy and fractals.py."""

import base64
import io
import json
import os
import select
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
from conftest import assert_trained
from PIL import Image

import fractals
import vit

PAGE_PATH = Path(__file__).parents[1] / "docs" / "ifs-viewer.html"
SKEWED = np.array([[[0.5, 0.2, -0.6], [-0.1, 0.4, -0.5]], [[0.3, 0.45, 0.5], [0.5, -0.1, 0.6]]])  # map 2 reflects
SEED_RANDOM = """() => {
  let state = 1;
  Math.random = () => (state = state * 48271 % 2147483647) / 2147483647;
}"""
# {key: (Chromium's key code, Firefox's)}
KEYS = {"Tab": (9, "\ue004"), "Enter": (13, "\ue006"), "Shift": (16, "\ue008"), "Control": (17, "\ue009")}


class Browser:
    """One headless tab. Each subclass implements its browser's protocol."""

    def __init__(self, executable, directory):
        self.executable, self.profile, self.downloads = executable, directory / "profile", directory / "downloads"
        self.profile.mkdir()
        self.downloads.mkdir()
        self.errors = []  # the page's exceptions and the browser's log entries

    def call(self, method, **params):
        self.send({"id": 1, "method": method, "params": params})
        while "id" not in (message := self.receive()):
            if message["method"] in self.ERROR_EVENTS:
                self.errors.append(message)
        assert "error" not in message, message
        return message["result"]

    def evaluate_on(self, selector, code):
        return self.evaluate(f"(element => {code})(document.querySelector({json.dumps(selector)}))")

    def click(self, selector):
        self.evaluate_on(selector, "element.click()")

    def get_text(self, selector):
        return self.evaluate_on(selector, "element.textContent")

    def fill(self, selector, value):
        events = "['input', 'change'].map(type => element.dispatchEvent(new Event(type, {bubbles: true})))"
        self.evaluate_on(selector, f"(element.value = {json.dumps(str(value))}, {events})")

    def load_text(self, text):
        self.fill("#text", text if isinstance(text, str) else json.dumps(np.asarray(text).tolist()))
        self.click("#load")

    def open_file(self, path):
        self.choose_file(path)
        wait_until(lambda: self.evaluate_on("#file", "!element.value"))

    def download_file(self, button, directory):
        """Click the button, and move the downloaded file into `directory`."""

        def is_downloaded():
            files = list(self.downloads.iterdir())
            return len(files) == 1 and files[0].suffix == ".json" and files[0].stat().st_size

        self.click(button)
        wait_until(is_downloaded)
        return next(self.downloads.iterdir()).move_into(directory)

    def get_system(self):
        return np.array(json.loads(self.evaluate_on("#text", "element.value")))

    def get_canvas_pixels(self):
        """Return (512, 512, RGBA), transparent in the pixels that have no point."""
        png = base64.b64decode(self.evaluate_on("#picture", "element.toDataURL()").split(",")[1])
        return np.array(Image.open(io.BytesIO(png)))

    def get_center(self, selector):
        """Return viewport coordinates (top, left), in the order of the system's (x, y)."""
        box = self.evaluate_on(selector, "element.getBoundingClientRect().toJSON()")
        return np.array([box["top"] + box["bottom"], box["left"] + box["right"]]) / 2

    def is_visible(self, selector):
        """Return whether the element is inside the viewport, and neither clipped nor occluded."""
        code = """{
          const { left, right, top, bottom } = element.getBoundingClientRect();
          const corners = [left + 4, right - 4].flatMap(x => [top + 4, bottom - 4].map(y => [x, y]));
          const isUnoccluded = corners.every(corner => element.contains(document.elementFromPoint(...corner)));
          const isClipped = element.scrollHeight > element.clientHeight || element.scrollWidth > element.clientWidth;
          return isUnoccluded && !isClipped;
        }"""
        return self.evaluate_on(selector, code)

    def scroll_to(self, selector):
        self.evaluate_on(selector, "element.scrollIntoView({block: 'nearest', inline: 'nearest'})")

    def get_handle_position(self, m, handle):
        return self.get_center(f"circle[data-map='{m}'][data-handle='{handle}']")

    def drag_whole_pixels(self, start, end, touch=False):
        """Drag from `start` to `end`, both rounded to integers, and return the pointer's displacement.

        Firefox rounds fractional mouse coordinates and truncates fractional touch coordinates.
        """
        start, end = np.round([start, end])
        self.drag(start, end, touch=touch)
        return end - start


class Chromium(Browser):
    """Driven by the DevTools protocol: JSON messages that end in a zero byte, on descriptors 3 and 4."""

    EXECUTABLES = "chromium", "chromium-browser", "google-chrome"
    ERROR_EVENTS = "Runtime.exceptionThrown", "Log.entryAdded"
    FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run
    --disable-background-networking --disable-component-update --disable-sync"""

    @contextmanager
    def launch(self):
        flags = [*self.FLAGS.split(), f"--user-data-dir={self.profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", self.executable, *flags]
        self.buffer, self.session = b"", {}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as self.process:
            target = self.call("Target.createTarget", url="about:blank")
            self.session = self.call("Target.attachToTarget", **target, flatten=True)
            for domain in ("Page", "Runtime", "Log"):
                self.call(f"{domain}.enable")
            self.call("Page.addScriptToEvaluateOnNewDocument", source=f"({SEED_RANDOM})()")
            self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self.downloads))
            yield self  # the browser exits when its pipes are closed

    def send(self, message):
        self.process.stdin.write(json.dumps(message | self.session).encode() + b"\0")
        self.process.stdin.flush()

    def receive(self):
        while b"\0" not in self.buffer:
            assert select.select([self.process.stdout], [], [], 60)[0], "The browser sent no message within 60 seconds."
            chunk = self.process.stdout.read1()
            assert chunk, "The browser has exited."
            self.buffer += chunk
        message, self.buffer = self.buffer.split(b"\0", 1)
        return json.loads(message)

    def load_page(self):
        self.call("Page.navigate", url=PAGE_PATH.as_uri())
        wait_until(lambda: self.evaluate("document.readyState == 'complete' && document.title"))

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, userGesture=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def choose_file(self, path):
        file = self.call("Runtime.evaluate", expression="document.querySelector('#file')")["result"]["objectId"]
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=file)

    def click_at(self, point, click_count=1):
        y, x = point
        for count in range(1, click_count + 1):
            for event_type in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=event_type, x=x, y=y, button="left", clickCount=count)

    def drag(self, *path, touch=False):
        for phase, (y, x) in [(0, path[0]), *((1, point) for point in path[1:]), (2, path[-1])]:
            if touch:
                event_type, points = ("touchStart", "touchMove", "touchEnd")[phase], [{"x": x, "y": y}] * (phase < 2)
                self.call("Input.dispatchTouchEvent", type=event_type, touchPoints=points)
            else:
                event_type = ("mousePressed", "mouseMoved", "mouseReleased")[phase]
                self.call("Input.dispatchMouseEvent", type=event_type, x=x, y=y, button="left", buttons=int(phase < 2))

    def press_key(self, key, modifiers=()):
        bit_mask = 2 * ("Control" in modifiers) + 8 * ("Shift" in modifiers)
        code, text = (KEYS[key][0], chr(KEYS[key][0])) if key in KEYS else (0, key)
        event = dict(key=key, windowsVirtualKeyCode=code, modifiers=bit_mask)
        self.call("Input.dispatchKeyEvent", type="keyDown", text="" if modifiers else text, **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)


class Firefox(Browser):
    """Driven by WebDriver BiDi: JSON messages on a WebSocket (RFC 6455), of which we need only whole text frames."""

    EXECUTABLES = "firefox-esr", "firefox"
    ERROR_EVENTS = ("log.entryAdded",)

    @contextmanager
    def launch(self):
        preferences = {
            "browser.download.folderList": 2,  # use browser.download.dir
            "browser.download.dir": str(self.downloads),
            "browser.download.alwaysOpenPanel": False,
            "network.dns.disabled": True,  # with no proxy either, the browser has no network access
            "network.proxy.type": 0,
        }
        lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items()]
        (self.profile / "user.js").write_text("".join(lines))
        command = [self.executable, "--headless", "--no-remote", "--remote-debugging-port=0", "--profile", self.profile]
        with subprocess.Popen(command, env=os.environ | {"HOME": str(self.profile)}) as process:
            try:
                with self.connect() as self.stream:
                    self.call("session.new", capabilities={})
                    self.call("session.subscribe", events=self.ERROR_EVENTS)
                    self.tab = {"context": self.call("browsingContext.create", type="tab")["context"]}
                    # In the browser's own documents, such as a new tab's first, a preload script makes Firefox 140
                    # log 'Permission denied to access property "length"'. So load the page, then add it to this tab.
                    self.load_page()
                    contexts = [self.tab["context"]]
                    self.call("script.addPreloadScript", functionDeclaration=SEED_RANDOM, contexts=contexts)
                    yield self
            finally:
                process.terminate()

    def connect(self):
        server_file = self.profile / "WebDriverBiDiServer.json"
        wait_until(lambda: server_file.exists() and server_file.stat().st_size)
        port = json.loads(server_file.read_text())["ws_port"]
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            stream = connection.makefile("rwb")  # keeps the socket open
        request = [
            "GET /session HTTP/1.1",
            f"Host: 127.0.0.1:{port}",
            "Connection: Upgrade",
            "Upgrade: websocket",
            "Sec-WebSocket-Version: 13",
            f"Sec-WebSocket-Key: {base64.b64encode(bytes(16)).decode()}",
        ]
        stream.write("\r\n".join([*request, "", ""]).encode())
        stream.flush()
        assert b" 101 " in stream.readline(), "The WebSocket handshake failed; expected status 101."
        while stream.readline().strip():
            pass
        return stream

    def send(self, message):
        text = json.dumps(message).encode().ljust(126)  # so that its length always takes two bytes
        mask = b"mask"
        masked = bytes(byte ^ mask[i % 4] for i, byte in enumerate(text))
        self.stream.write(b"\x81\xfe" + len(text).to_bytes(2) + mask + masked)
        self.stream.flush()

    def receive(self):
        header = self.stream.read(2)
        assert header.startswith(b"\x81"), "The browser has exited."
        length = header[1]
        if length >= 126:
            length = int.from_bytes(self.stream.read(2 if length == 126 else 8))
        return json.loads(self.stream.read(length))

    def load_page(self):
        self.call("browsingContext.navigate", **self.tab, url=PAGE_PATH.as_uri(), wait="complete")

    def resize(self, width, height):
        self.call("browsingContext.setViewport", **self.tab, viewport={"width": width, "height": height})

    def evaluate_raw(self, expression):
        options = dict(target=self.tab, awaitPromise=False, userActivation=True)
        reply = self.call("script.evaluate", expression=expression, **options)
        assert reply["type"] == "success", reply
        return reply["result"]

    def evaluate(self, expression):
        return json.loads(self.evaluate_raw(f"JSON.stringify({expression})").get("value", "null"))

    def choose_file(self, path):
        file = self.evaluate_raw("document.querySelector('#file')")
        self.call("input.setFiles", **self.tab, element=file, files=[str(path)])

    def perform_actions(self, device, actions):
        self.call("input.performActions", **self.tab, actions=[device | {"actions": actions}])
        self.call("input.releaseActions", **self.tab)

    def drag(self, *path, touch=False, click_count=1):
        pointer_type = "touch" if touch else "mouse"
        start, *moves = ({"type": "pointerMove", "x": x, "y": y} for y, x in path)
        gesture = [{"type": "pointerDown", "button": 0}, *moves, {"type": "pointerUp", "button": 0}]
        self.perform_actions(
            {"type": "pointer", "id": pointer_type, "parameters": {"pointerType": pointer_type}},
            [start, *gesture * click_count],
        )

    def click_at(self, point, click_count=1):
        self.drag(point, click_count=click_count)

    def press_key(self, key, modifiers=()):
        keys = [KEYS[name][1] if name in KEYS else name for name in (*modifiers, key)]
        self.perform_actions({"type": "key", "id": "keyboard"}, [{"type": "keyDown", "value": value} for value in keys])


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout} seconds."
        time.sleep(0.01)


@pytest.fixture(scope="module", params=[Chromium, pytest.param(Firefox, marks=pytest.mark.extra)])
def browser(request, tmp_path_factory):
    browser_class = request.param
    executable = next(filter(shutil.which, browser_class.EXECUTABLES), None)
    if not executable:
        pytest.skip(f"needs {' or '.join(browser_class.EXECUTABLES)} on PATH")
    with browser_class(executable, tmp_path_factory.mktemp("browser")).launch() as browser:
        browser.load_page()
        yield browser


@pytest.fixture
def page(browser):
    """The page with SKEWED at 1,000 points. Any exception or log entry from the page fails the test."""
    browser.resize(1120, 1500)
    browser.fill("#points", 1000)
    browser.fill("#odds", "determinant")
    browser.load_text(to_systems_json(SKEWED.tolist()))
    browser.click("#rows tr")
    browser.evaluate("(document.activeElement.blur(), scrollTo(0, 0))")
    yield browser
    errors, browser.errors = browser.errors, []
    assert not errors


def to_systems_json(*systems):
    return json.dumps({"format": 1, "systems": systems})


def build_rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def compute_singular_values(maps):
    return np.linalg.svd(maps[..., :2], compute_uv=False)


def is_close(a, b, tolerance=5e-3):
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=0, atol=tolerance)


@pytest.mark.parametrize("touch", [False, True])
def test_dragging_the_shift_handle_translates_only_that_map(page, touch):
    first, second = page.get_handle_position(0, "shift"), page.get_handle_position(1, "shift")
    scale = (second - first) / (SKEWED[1, :, 2] - SKEWED[0, :, 2])
    assert scale[0] > 0 and scale[0] == pytest.approx(scale[1], rel=1e-3)
    start = second + 3  # off center
    displacement = page.drag_whole_pixels(start, start + scale * [-0.3, 0.2], touch=touch)
    expected = SKEWED.copy()
    expected[1, :, 2] += displacement / scale
    assert is_close(page.get_system(), expected, 1e-3)


@pytest.mark.parametrize("touch", [False, True])
def test_dragging_from_an_empty_area_changes_nothing(page, touch):
    center = page.get_center("#plane")
    page.drag(center - 0.45 * page.evaluate_on("#plane", "element.clientWidth"), center, touch=touch)
    assert is_close(page.get_system(), SKEWED, 0)


@pytest.mark.parametrize("m", [0, 1])
@pytest.mark.parametrize("axis, handle", [(0, "σ₁"), (1, "σ₂")])
def test_dragging_an_axis_handle_scales_and_rotates_the_axis(page, m, axis, handle):
    page.click(f"#rows tr:nth-child({m + 1})")
    center, start = page.get_handle_position(m, "shift"), page.get_handle_position(m, handle)
    pixel_distance = np.linalg.norm(page.get_handle_position(1, "shift") - page.get_handle_position(0, "shift"))
    scale = pixel_distance / np.linalg.norm(np.ptp(SKEWED, axis=0)[:, 2])  # pixels per unit
    u, sigma, vt = np.linalg.svd(SKEWED[m, :, :2])
    direction = (start - center) / np.linalg.norm(start - center)
    assert abs(direction @ u[:, axis]) == pytest.approx(1, abs=1e-4)
    end = center + build_rotation(0.7) @ (start - center + 0.08 * scale * direction)
    offset = start - center + page.drag_whole_pixels(start, end)
    angle = np.arctan2(offset[1], offset[0]) - np.arctan2(direction[1], direction[0])
    sigma[axis] += (np.linalg.norm(offset) - np.linalg.norm(start - center)) / scale
    expected = np.c_[build_rotation(angle) @ u @ np.diag(sigma) @ vt, SKEWED[m, :, 2]]
    assert is_close(page.get_system()[m], expected, 1e-3)


@pytest.mark.parametrize("m", [0, 1])
def test_dragging_phi_rotates_the_input_and_preserves_the_ellipse(page, m):
    page.click(f"#rows tr:nth-child({m + 1})")
    center, start = page.get_handle_position(m, "shift"), page.get_handle_position(m, "φ")
    offset = start - center + page.drag_whole_pixels(start, center + build_rotation(1) @ (start - center))
    input_rotation = np.linalg.solve(SKEWED[m, :, :2], page.get_system()[m, :, :2])
    angle = np.arctan2(input_rotation[1, 0], input_rotation[0, 0])
    assert is_close(input_rotation, build_rotation(angle), 1e-9) and abs(angle) > 0.5
    new_offset = page.get_handle_position(m, "φ") - page.get_handle_position(m, "shift")
    assert is_close(new_offset / np.linalg.norm(new_offset), offset / np.linalg.norm(offset), 1e-3)


def test_table_displays_the_entries_and_the_svd(page):
    for m, matrix in enumerate(SKEWED):
        row = page.evaluate_on(
            f"#rows tr:nth-child({m + 1})", "[...element.querySelectorAll('input')].map(cell => +cell.value)"
        )
        (theta, phi), mirror = np.radians(row[8:]), [1, np.sign(np.linalg.det(matrix[:, :2]))]
        assert is_close(row[:8], [*matrix.flat, *compute_singular_values(matrix)], 1e-3)
        assert is_close(build_rotation(theta) @ np.diag(row[6:8]) * mirror @ build_rotation(phi), matrix[:, :2])


def test_editing_a_cell_changes_that_entry_and_an_empty_cell_reverts(page):
    page.evaluate_on("[name=c]", "(element.focus(), element.select())")
    for key in [*"0.25", "Enter"]:
        page.press_key(key)
    page.fill("[name=a]", "")
    assert page.get_system().tolist() == [[[0.5, 0.2, -0.6], [0.25, 0.4, -0.5]], SKEWED[1].tolist()]


def test_editing_a_singular_value_clamps_the_other(page):
    for name, value, expected in [("s2", 0.8, [0.8, 0.8]), ("s1", 0.3, [0.3, 0.3]), ("s2", -1, [0.3, 0])]:
        page.fill(f"[name={name}]", value)
        assert is_close(compute_singular_values(page.get_system()[0]), expected, 1e-9)


def test_mirror_reflects_one_map(page):
    page.click(".mirror")
    assert is_close(page.get_system(), [SKEWED[0] * [1, -1, 1], SKEWED[1]], 1e-9)


def test_remove_keeps_at_least_two_maps(page):
    page.click("#add")
    page.click(".remove")
    page.click(".remove")
    assert len(page.get_system()) == 2 and is_close(page.get_system()[0], SKEWED[1], 0)


def test_add_stops_at_16_maps(page):
    page.evaluate_on("#add", "Array.from({length: 20}, () => element.click())")
    assert len(page.get_system()) == page.evaluate_on("#rows", "element.rows.length") == 16


@pytest.mark.parametrize("alpha, relation", [(3.9, "below"), (4.2, "within"), (4.6, "above")])
def test_gauge_compares_alpha_with_its_range(page, alpha, relation):
    page.load_text(fractals.sample_system(3, Random(0), alpha))
    assert f"{alpha:.2f}, {relation} the good range of 4 to 4.5" in page.get_text("#alpha")
    needle, target_range = (
        page.evaluate_on(selector, "element.getBoundingClientRect().toJSON()") for selector in ("#needle", "#good")
    )
    assert (needle["left"] + 2 - target_range["left"]) / target_range["width"] == pytest.approx(
        (alpha - 4) / 0.5, abs=0.02
    )


@pytest.mark.parametrize("n", [2, 3, 16])
def test_sampler_distribution_matches_fractals_py(page, n):
    actual, rng = np.array(page.evaluate(f"Array.from({{length: 600}}, () => sampleSystem({n}))")), Random(0)
    alphas = (compute_singular_values(actual) @ [1, 2]).sum(axis=1)
    assert is_close(np.quantile(alphas, [0, 0.5, 1]), (n + np.array([5, 5.5, 6])) / 2, 0.04)
    assert (5 + n) / 2 <= alphas.min() and alphas.max() <= (6 + n) / 2 and compute_singular_values(actual).max() <= 1
    expected = [fractals.sample_singular_values(n, alpha, rng) for alpha in alphas]
    assert is_close(compute_singular_values(actual).mean(axis=0), np.mean(expected, axis=0), 0.06)
    assert is_close(np.mean(np.linalg.det(actual[..., :2]) < 0), 0.5, 0.06) and is_close(actual.mean(), 0, 0.03)
    assert is_close(np.quantile(actual[..., 2], [0, 0.25, 1]), [-1, -0.5, 1], 0.06)


@pytest.mark.parametrize("n", [2, 3, 16])
def test_sample_button_loads_a_system_in_range(page, n):
    page.fill("#count", n)
    page.click("#sample")
    assert len(page.get_system()) == n and "within" in page.get_text("#alpha")


def test_images_match_fractals_py_and_presets_are_upright(page):
    def downsample(mask):
        return mask.reshape(64, 8, 64, 8).any(axis=(1, 3))

    def compute_iou(a, b):
        return (a & b).sum() / (a | b).sum()

    def get_checked_silhouette():
        actual = downsample(page.get_canvas_pixels()[..., 3] > 0)
        expected = downsample(fractals.render_density(page.get_system(), 512, Random(0), patches=False) > 0)
        assert compute_iou(actual, expected) > 0.85 and not page.get_text("#message")
        return actual

    page.fill("#points", 100_000)
    skewed, presets = get_checked_silhouette(), {}
    assert all(compute_iou(skewed, other) < 0.5 for other in (skewed.T, skewed[::-1], skewed[:, ::-1]))  # detects flips
    for i, name in enumerate(["fern", "dragon", "triangle", "carpet"]):
        page.click(f"#presets button:nth-child({i + 1})")
        assert name in page.get_text(f"#presets button:nth-child({i + 1})").lower()
        presets[name] = get_checked_silhouette()
    assert presets["triangle"][0].sum() <= 3 and presets["triangle"][-1].all()
    assert presets["fern"][:16].sum() < presets["fern"][-24:-8].sum() and not presets["carpet"][23:41, 23:41].any()


def test_uniform_probabilities_change_the_table_and_the_density(page):
    page.load_text(
        [[[0.8, 0, 0], [0, 0.8, 0]], [[0.2, 0, 0.8], [0, 0.2, 0.8]]]
    )  # a diagonal, whose last fifth is map 2's
    assert (page.get_text("output"), page.get_text("tr + tr output")) == ("94.1%", "5.9%")
    by_determinant = page.get_canvas_pixels()[410:, 410:, 3].sum()
    page.fill("#odds", "uniform")
    assert page.get_text("output") == "50.0%" and page.get_canvas_pixels()[410:, 410:, 3].sum() > 1.5 * by_determinant


def render_colors(page, mode):
    """Select a color mode, and return the colors (n, 3) of the pixels that have a point."""
    page.fill("#colour", mode)
    pixels = page.get_canvas_pixels()
    return pixels[pixels[..., 3] > 0, :3]


def test_point_count_sets_the_number_of_black_pixels(page):
    colors = render_colors(page, "black")
    page.fill("#points", 10_000)
    assert not colors.any() and 500 < len(colors) <= 1000 < len(render_colors(page, "black"))


def test_each_map_has_its_own_color(page):
    assert len(np.unique(render_colors(page, "map"), axis=0)) == 2


def test_density_colors_match_fractals_py(page):
    page.fill("#odds", "uniform")
    page.fill("#points", 10_000)
    page.load_text([[[0, 0, 0], [0, 0, 0]]] * 3 + [[[0, 0, 1], [0, 0, 1]]])  # two points, with densities 3:1
    page.fill("#hue", 40)
    expected = np.zeros((3, 1, 2), np.float32)
    fractals.colorize_density(expected, np.float32([[1, 1 / 3]]), np.array([(255, 40), (0, 0.8), (0, 1)]), 1, 0)
    dense, sparse = render_colors(page, "paper")
    assert is_close(dense, 255 * expected[:, 0, 0], 1) and is_close(sparse, 255 * expected[:, 0, 1], 45)


def test_systems_round_trip_through_the_page(page, tmp_path):
    fractals.main(["sample", "--num_systems", "5", "--output_dir", str(tmp_path / "sampled")])
    expected = fractals.read_systems(tmp_path / "sampled" / "systems.json", 5)
    page.open_file(tmp_path / "sampled" / "systems.json")
    for system in expected:
        assert is_close(page.get_system(), system, 0)
        page.click("#next")
    page.fill("#number", 2)
    page.fill("[name=e]", 0.125)
    page.click("#previous")
    page.click("#duplicate")
    page.load_text(SKEWED)
    expected[2][0, 0, 2] = 0.125
    expected.insert(2, SKEWED)
    saved = fractals.read_systems(page.download_file("#saveAll", tmp_path), 100)
    assert [system.tolist() for system in saved] == [system.tolist() for system in expected]


def make_scaling_map(factor, shift=0):
    return [[factor, 0, shift], [0, factor, 0]]


VALID_SYSTEM = [make_scaling_map(0.5), make_scaling_map(0.5, 1)]
EXPANDING = [
    [[4, 0, 0], [0, 0.001, 0]],
    make_scaling_map(0.5, 1),
    make_scaling_map(0.6, -1),
]  # but contractive on average
FILES = {  # {name: (the file's text, a substring of the page's error)}
    "byte-order mark": ("\ufeff" + to_systems_json(VALID_SYSTEM) + "\r\n", ""),
    "contractive on average": (to_systems_json([[[1.2, 0, 0], [0, 0.1, 0]], make_scaling_map(0.6, 1)]), ""),
    "many maps": (to_systems_json([make_scaling_map(0.1, i) for i in range(64)]), ""),
    "empty": ("", "empty"),
    "truncated": (to_systems_json(VALID_SYSTEM)[:-5], "not valid JSON"),
    "markup": ("<img src=x>", "not valid JSON"),
    "null": ("null", "format 1"),
    "newer format": (json.dumps({"format": 2, "systems": [VALID_SYSTEM]}), "format 1"),
    "no systems": (to_systems_json(), "holds no systems"),
    "one map": (to_systems_json(VALID_SYSTEM[:1]), "2 to 64 matrices"),
    "short row": (to_systems_json([make_scaling_map(0.5), [[1, 0], [0, 1]]]), "2 × 3"),
    "string entry": (to_systems_json([make_scaling_map(0.5), make_scaling_map("half")]), "numbers"),
    "entry too large": (to_systems_json([make_scaling_map(0.5), make_scaling_map(0.5, 1e6)]), "under 1e6"),
    "expanding": (
        to_systems_json(VALID_SYSTEM, [make_scaling_map(1.1), make_scaling_map(0.2, 1)]),
        "System 1 diverges",
    ),
    "only translations": (to_systems_json([make_scaling_map(1), make_scaling_map(1, 1)]), "diverges"),
    "shared fixed point": (to_systems_json([make_scaling_map(0.5, 1), make_scaling_map(0.75, 0.5)]), "one point"),
    "zero-probability map": (to_systems_json([make_scaling_map(0.5), [[0.6, 0, 1], [0, 0, 0]]]), "one point"),
}


@pytest.mark.parametrize("name", FILES)
def test_page_rejects_the_same_files_as_fractals_py(page, tmp_path, name):
    (text, expected_error), path = FILES[name], tmp_path / "systems.json"
    path.write_text(text)
    page.open_file(path)
    message = page.get_text("#message")
    if expected_error:
        with pytest.raises(vit.InputError):
            fractals.main(
                ["export", "--systems", str(path), "--num_images", "1", "--output_dir", str(tmp_path / "out")]
            )
        assert (
            expected_error in message
            and message.endswith(".")
            and page.evaluate_on("#message", "element.children.length") == 0
        )
        assert message.startswith("Could not open systems.json, so nothing changed.")
        page.fill("#points", 1000)  # forces a redraw
        assert is_close(page.get_system(), SKEWED, 0)
    else:
        assert "Could not" not in message and is_close(page.get_system(), fractals.read_systems(path, 10)[0], 0)


def test_diverging_edit_is_reported_and_cannot_be_saved(page):
    page.fill("[name=a]", 5)
    assert page.get_text("#message").startswith("This system diverges") and not page.get_canvas_pixels().any()
    page.click("#saveOne")
    assert page.get_text("#message").startswith("Could not save, so nothing changed. The system diverges")
    page.fill("[name=a]", 0.5)
    assert not page.get_text("#message") and page.get_canvas_pixels().any()


def test_expanding_map_causes_a_warning(page):
    page.load_text(EXPANDING)
    assert page.get_text("#message").startswith("Map 1 expands") and page.get_canvas_pixels().any()


def test_divergence_with_uniform_probabilities_is_reported(page):
    page.load_text(EXPANDING)
    page.fill("#odds", "uniform")
    assert page.get_text("#message").startswith("With uniform probabilities, this system diverges")


VIEWPORTS = [(1366, 650), (1024, 768), (375, 667)]
VIEWPORTS += [
    pytest.param(size, marks=pytest.mark.extra) for size in [(1000, 560), (768, 1024), (844, 390), (360, 560)]
]
for_each_viewport = pytest.mark.parametrize("viewport", VIEWPORTS, ids=lambda viewport: f"{viewport[0]}x{viewport[1]}")


def make_system(n):
    return [make_scaling_map(0.3, i / n) for i in range(n)]


def test_ten_clicks_on_next_reach_system_ten(page):
    systems = [system.tolist() for system in fractals.sample_systems(12)]
    page.resize(1024, 768)
    page.load_text(to_systems_json(*systems))
    page.scroll_to("#next")
    page.click_at(page.get_center("#next"), click_count=10)
    assert page.evaluate_on("#number", "element.value") == "10" and page.evaluate("systems") == systems


@for_each_viewport
def test_control_positions_do_not_depend_on_content(page, viewport):
    def get_control_boxes():
        controls = "button:not(td *), select, textarea, svg, #number, #hue, #rows tr:first-child :is(input, button)"
        boxes = page.evaluate(
            f"[...document.querySelectorAll('{controls}')].map(element => element.getBoundingClientRect().toJSON())"
        )
        return [[box["left"], box["top"], box["right"], box["bottom"]] for box in boxes]

    page.resize(*viewport)
    page.scroll_to("#load")  # at the bottom, a page that got shorter would have to scroll
    before = get_control_boxes()
    for text in [to_systems_json(make_system(16)), to_systems_json(*[make_system(2)] * 101), "not JSON"]:
        page.load_text(text)
        assert is_close(get_control_boxes(), before, 1.01)  # Firefox rounds a scroll to a whole pixel, a moment later
    page.fill("[name=a]", 50)
    assert "diverges" in page.get_text("#message") and is_close(get_control_boxes(), before, 1.01)


@pytest.mark.parametrize("m", [0, 4])
def test_double_click_removes_one_map(page, m):
    page.resize(1024, 768)
    page.load_text(make_system(5))
    button = f"#rows tr:nth-child({m + 1}) .remove"
    page.scroll_to(button)
    page.click_at(page.get_center(button), click_count=2)
    assert page.get_system().tolist() == make_system(5)[:m] + make_system(5)[m + 1 :]


def test_added_map_is_scrolled_into_view(page):
    page.resize(1366, 650)
    page.load_text(make_system(10))
    page.click("#add")
    assert page.is_visible("#rows tr:last-child .remove") and page.is_visible("#add")


def test_every_edit_can_be_undone_and_redone(page, tmp_path):
    def get_state():
        return page.get_text("#total"), page.evaluate_on("#number", "element.value"), page.get_system().tolist()

    (tmp_path / "other.json").write_text(to_systems_json(VALID_SYSTEM, make_system(3), make_system(4)))
    start = page.get_handle_position(0, "shift")
    buttons = [".mirror", "#add", ".remove", "#sample", "#presets button", "#duplicate"]
    edits = [
        partial(page.drag, start, start + 10, start + 20),
        partial(page.fill, "[name=a]", 0.4),
        *(partial(page.click, button) for button in buttons),
        partial(page.load_text, VALID_SYSTEM),
        partial(page.open_file, tmp_path / "other.json"),
    ]
    states = [get_state()]
    for edit in edits:
        edit()
        assert get_state() != states[-1]
        states.append(get_state())
    page.click("#next")  # neither this nor a rejected text is an edit
    page.load_text("not JSON")
    for button, expected in [("#undo", states[-2::-1]), ("#redo", states[1:])]:
        for state in expected:
            page.click(button)
            assert get_state() == state
    page.press_key("z", modifiers=["Control"])
    assert get_state() == states[-2]
    page.press_key("z", modifiers=["Control", "Shift"])
    assert get_state() == states[-1]
    page.click("#undo")
    page.click("#sample")
    assert page.evaluate_on("#redo", "element.disabled")


@for_each_viewport
def test_canvas_alpha_and_warning_stay_visible(page, viewport):
    def find_hidden_elements():
        return [selector for selector in ("#picture", "#alpha", "#message") if not page.is_visible(selector)]

    page.resize(*viewport)
    page.click("#presets button")
    page.click("#rows tr:nth-child(2)")  # the fern's large map
    page.scroll_to("#plane")
    assert "within" in page.get_text("#alpha")
    for warning in ("Map 2 expands", "diverges"):  # at a σ₁ of about 1.1, and then 1.5
        center, start = page.get_handle_position(1, "shift"), page.get_handle_position(1, "σ₁")
        page.drag(start, center + 1.25 * (start - center))
        assert warning in page.get_text("#message") and not find_hidden_elements() and page.is_visible("#plane")
        assert "does not apply" in page.get_text("#alpha") and not page.evaluate_on(
            "#good", "element.checkVisibility()"
        )
    for control in ("#rows tr:last-child .remove", "#load", "#sample", "#hue"):
        page.scroll_to(control)
        assert not find_hidden_elements() and page.is_visible(control), control
    assert page.evaluate_on("html", "element.scrollWidth <= element.clientWidth")


def test_png_is_rejected_with_its_file_name(page, tmp_path):
    page.resize(360, 560)
    Image.new("RGB", (8, 8)).save(tmp_path / "grid.png")
    page.open_file(tmp_path / "grid.png")
    assert page.get_text("#message") == (
        "Could not open grid.png, so nothing changed. It is not valid JSON. "
        "Expected a systems.json in format 1, or a list of maps."
    )
    assert page.is_visible("#message") and page.evaluate("systems") == [SKEWED.tolist()]


def run_example_command(page, path, *flags):
    """Run the page's example command that names this file, in the file's directory. Return its output directory."""
    commands = page.evaluate("[...document.querySelectorAll('code')].map(element => element.textContent)")
    [argv] = [argv for argv in map(shlex.split, commands) if path.name in argv]
    assert argv[:2] == ["python", "fractals.py"]
    with chdir(path.parent):
        fractals.main([*argv[2:], "--output_dir", "run", *flags])
    return path.parent / "run"


def test_preview_command_reads_the_saved_system(page, tmp_path):
    page.load_text(to_systems_json(*[VALID_SYSTEM] * 20, SKEWED.tolist(), VALID_SYSTEM))
    page.fill("#number", 20)
    page.fill("[name=e]", 0.125)
    path = page.download_file("#saveOne", tmp_path)
    [saved] = fractals.read_systems(path, 100)
    assert saved[0, 0, 2] == 0.125 and is_close(saved, page.get_system(), 0)
    assert (run_example_command(page, path) / "grid.png").exists()


def test_save_all_is_disabled_for_one_system(page):
    assert page.evaluate_on("#saveAll", "element.disabled")  # training needs at least 2 classes


def test_training_command_reads_the_saved_systems(page, tmp_path):
    page.load_page()
    page.click("#sample")
    output_directory = run_example_command(
        page, page.download_file("#saveAll", tmp_path), "--steps", "2", "--evaluations", "0"
    )
    assert_trained(output_directory, steps=2)


def test_help_defines_the_symbols(page):
    text = " ".join(page.evaluate_on("body", "element.innerText").split())
    assert "σ₁ and σ₂ are the singular values" in text and "α is the paper's σ-factor" in text


def test_tabbing_to_a_row_selects_its_map(page):
    page.evaluate_on("[name=phi]", "element.focus()")
    for key in ["Tab", "Tab"]:  # past Mirror, and Remove is disabled
        page.press_key(key)
    assert (
        page.evaluate_on("tr.selected", "element.sectionRowIndex") == 1
        and page.evaluate_on("[data-handle=σ₁]", "element.dataset.map") == "1"
    )
    for key in [*"0.2", "Tab", *"0.1", "Enter"]:  # typing still replaces the cell's content
        page.press_key(key)
    assert page.get_system()[1, 0].tolist() == [0.2, 0.1, 0.5]


@pytest.mark.parametrize("viewport", [(1024, 768), (375, 667)])
def test_negative_numbers_fit_their_cells(page, viewport):
    page.resize(*viewport)
    page.load_text([[[-0.388, -0.288, -0.888], [-0.188, -0.488, -0.888]], [[-0.5, 0.008, 1], [-0.008, -0.5, 1]]])
    page.fill("[name=e]", -18.888)
    assert page.evaluate_on(
        "#rows", "[...element.querySelectorAll('input')].every(cell => cell.scrollWidth <= cell.clientWidth)"
    )
