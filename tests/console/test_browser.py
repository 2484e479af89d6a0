"""Tests of the console in Chromium, while other operators and searches modify the gallery concurrently."""

import csv
import io
import time
from contextlib import ExitStack, closing

import pytest
from argon2 import PasswordHasher
from conftest import require_program
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import alert_is_present
from selenium.webdriver.support.wait import WebDriverWait
from support.console_clients import (
    PASSWORD,
    add_photo,
    add_test_operators,
    create_synthetic_gallery,
    log_in_with_browser,
    record_sighting,
    start_chromium,
    start_console,
    submit_review,
)
from support.database import execute_sql

from edgeface.api import console as api
from edgeface.api.gallery import list_people, remove_people, remove_photos, set_terms
from edgeface.recognition.events import Candidate
from edgeface.review import operators, retention
from edgeface.storage.database import Gallery

ANNA, ALVAREZ, BOB = "Anna", "Anna Álvarez", "Bob"


class ConsoleTab:
    """A page object for a browser tab that is logged in as an administrator to a dedicated console server."""

    def __init__(self, browser, gallery_path, exit_stack):
        self.browser, self._gallery_path, self._exit_stack = browser, gallery_path, exit_stack
        self.url = exit_stack.enter_context(start_console(gallery_path))
        log_in_with_browser(browser, self.url, "ada")

    def restart_server(self):
        self._exit_stack.close()
        self.wait_for_text("cannot be reached")
        self._exit_stack.enter_context(start_console(self._gallery_path, port=int(self.url.split(":")[2].strip("/"))))

    def open_page(self, relative_url):
        self.browser.get(self.url + relative_url)

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 20, 0.03).until(lambda _: condition())

    def evaluate_js(self, expression):
        return self.browser.execute_script(f"return {expression}")

    @property
    def text(self):
        """The page's visible text, which is empty until the page has loaded."""
        return self.evaluate_js("document.readyState == 'complete' ? document.body.innerText : ''")

    @property
    def focused_field(self):
        """The [name, value] of the focused field."""
        return self.evaluate_js("[document.activeElement.name, document.activeElement.value]")

    @property
    def listed_entry_ids(self):
        return self.evaluate_js("[...document.querySelectorAll('li[data-key]')].map(row => +row.dataset.key)")

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_for_url(self, relative_url):
        self.wait_until(lambda: self.browser.current_url == self.url + relative_url and self.text)

    def find_element(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def click_control(self, text):
        """Click the link or button in the main element whose label is `text`."""
        self.browser.find_element(By.XPATH, f"//main//*[self::a or self::button][normalize-space()='{text}']").click()

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def press_ctrl_enter(self):
        ActionChains(self.browser).key_down(Keys.CONTROL).send_keys(Keys.ENTER).key_up(Keys.CONTROL).perform()

    def record_departures(self):
        """Start recording each form submission and navigation as it begins, before the server receives it."""
        self.browser.execute_script(
            "window.departures = [];"
            "addEventListener('submit', event => departures.push(event.target.action), true);"
            "navigation.addEventListener('navigate', event => departures.push(event.destination.url))"
        )

    def collect_departures(self):
        """Return the recorded URLs once any pending navigation shortcut has run, or None if the page was replaced."""
        # Timers with equal delays fire in the order in which they were set.
        return self.browser.execute_async_script(
            "setTimeout(() => arguments[0](window.departures), NAVIGATION_DELAY_MS)"
        )

    def wait_for_dialog(self):
        return self.wait_until(lambda: alert_is_present()(self.browser))

    def log_in_again(self):
        self.click_link("Log in again")
        self.wait_for_text("Log in to review")
        self.press_keys("Ada", Keys.TAB, PASSWORD, Keys.ENTER)

    def click_link(self, text):
        self.browser.find_element(By.LINK_TEXT, text).click()

    def export_csv(self, download_directory):
        """Download the queue's CSV export to `download_directory`, and return its rows."""
        self.browser.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(download_directory)}
        )
        self.click_control("Export CSV")
        csv_text = self.wait_until(
            lambda: (path := download_directory / "queue.csv").exists() and path.read_text("utf-8-sig")
        )
        return list(csv.DictReader(io.StringIO(csv_text)))


@pytest.fixture(scope="module")
def browser():
    for program in ("chromium", "chromedriver"):
        require_program(program)
    with start_chromium() as driver:
        yield driver


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(operators, "_HASHER", PasswordHasher(1, 8, 1))
    with closing(
        Gallery(add_test_operators(create_synthetic_gallery(tmp_path / "g.db", [ANNA, ALVAREZ, BOB])))
    ) as gallery:
        yield gallery


@pytest.fixture
def tab(browser, store):
    """A logged-in tab. Teardown asserts that no script logged an error."""
    with ExitStack() as exit_stack:
        yield ConsoleTab(browser, store.path, exit_stack)
        browser.get("about:blank")
    assert [log_entry for log_entry in browser.get_log("browser") if log_entry["source"] != "network"] == []


def get_verdicts(store):
    """Return the (entry id, verdict, note) of each review by the logged-in operator, in order."""
    return execute_sql(store.path, "SELECT entry, verdict, note FROM reviews WHERE reviewer = 'ada' ORDER BY record")


def test_newer_crops_preserve_note_and_focus_and_clear_the_verdict(tab, store):
    record_sighting(store, 1, BOB)
    record_sighting(store, 2, ANNA, final=False)
    tab.open_page("entries/2")
    tab.press_keys("s", "n", "I think ")
    record_sighting(store, 2, ANNA, ALVAREZ, reasons=("blurred",))
    tab.wait_for_text("out of focus")
    tab.press_keys("the jaw is identical")
    assert tab.focused_field == ["note", "I think the jaw is identical"]
    assert "Newer pictures have come" in tab.text
    tab.press_ctrl_enter()
    tab.wait_for_text("choose a verdict first")
    tab.press_keys(Keys.ESCAPE, "s", Keys.ENTER)
    tab.wait_for_text("Recorded for entry 2")
    assert get_verdicts(store) == [(2, "same", "I think the jaw is identical")]

    tab.click_control("Take it back")
    tab.click_control("Take my verdict back")
    tab.wait_for_text("Taken back: Same person")
    assert tab.find_element("[name=note]").get_property("value") == ""
    tab.press_keys("c", Keys.ENTER)
    tab.wait_for_text("Recorded for entry 2: can't tell")
    assert api.verify_audit(store.path).problems == []


@pytest.mark.parametrize(
    ("close_entry", "state_label"),
    [
        (lambda store: [submit_review(store, name, "different", entry_id=2) for name in ("ben", "cy")], "Rejected"),
        (lambda store: record_sighting(store, 2), "Withdrawn"),
        (lambda store: remove_people(ANNA, store.path), "Withdrawn"),
    ],
    ids=["closed by colleagues", "withdrawn", "person removed"],
)
def test_entry_closed_during_review_shows_new_state_and_blocks_submission(tab, store, close_entry, state_label):
    record_sighting(store, 1, BOB)
    record_sighting(store, 2, ANNA, final=False)
    tab.open_page("entries/2")
    tab.press_keys("s", "n", "I think ")
    close_entry(store)
    tab.wait_for_text(state_label)
    tab.press_keys("the jaw is identical")
    assert tab.focused_field == ["note", "I think the jaw is identical"]
    assert f"now marked “{state_label}”" in tab.text
    tab.press_ctrl_enter()
    tab.wait_for_text("was not sent")
    assert (get_verdicts(store), tab.browser.current_url) == ([], f"{tab.url}entries/2")


def test_text_typed_outside_the_note_neither_submits_nor_navigates(tab, store):
    for encounter_id in (1, 2):
        record_sighting(store, encounter_id, ANNA)
    tab.open_page("entries/2")
    tab.record_departures()
    for text in ("the jaw is identical", "jaw differs", "same ears ", "quite sure", "different nose"):
        tab.press_keys(Keys.ESCAPE, text, Keys.ENTER)
        tab.press_ctrl_enter()
    assert tab.collect_departures() == []
    assert (get_verdicts(store), tab.browser.current_url) == ([], f"{tab.url}entries/2")


def test_word_made_of_shortcut_keys_neither_submits_nor_navigates(tab, store):
    for encounter_id in (1, 2):
        record_sighting(store, encounter_id, ANNA, BOB)
    tab.open_page("entries/2")
    tab.record_departures()
    for word in ("sees", "see", "led", "else", "dd", "jed", "sq", "s2", "s.", "7s", "c ", "s" + Keys.BACKSPACE):
        tab.press_keys(Keys.ESCAPE, word, Keys.ENTER)
        assert tab.evaluate_js("document.querySelector('[name=verdict]:checked')") is None, word
    tab.press_keys(Keys.ESCAPE, "d", Keys.ESCAPE, "eel", Keys.ENTER)
    assert tab.collect_departures() == []
    assert (get_verdicts(store), tab.browser.current_url) == ([], f"{tab.url}entries/2")

    # Paging quickly through the images, and then changing the verdict after a pause, is not treated as typing.
    tab.press_keys(Keys.ESCAPE, "l", "l", "e")
    for key in "sd":
        time.sleep(1.1)
        tab.press_keys(key)
    tab.press_keys(Keys.ENTER)
    tab.wait_for_text("Recorded for entry 2")
    assert get_verdicts(store) == [(2, "different", "")]


def test_enter_submits_verdict_and_double_click_submits_once(tab, store):
    for encounter_id in (1, 2, 3):
        record_sighting(store, encounter_id, ANNA, BOB)
    tab.open_page("entries/3")
    tab.press_keys("s", "n", "the brow", Keys.ESCAPE, Keys.ENTER)
    tab.wait_for_text("Recorded for entry 3")
    tab.press_keys("d", Keys.ARROW_DOWN)
    assert (tab.evaluate_js("scrollY") > 0, "Recorded" in tab.text) == (True, False)
    tab.find_element(".strip button:last-child").click()
    tab.press_keys(Keys.ENTER)
    tab.wait_for_text("Recorded for entry 2")
    tab.press_keys("c")
    ActionChains(tab.browser, duration=0).double_click(tab.find_element("#review .primary")).perform()
    tab.wait_for_text("Nothing is waiting")
    assert [notice.text[:20] for notice in tab.browser.find_elements(By.CSS_SELECTOR, "main .notice")] == [
        "Recorded for entry 1"
    ]
    assert get_verdicts(store) == [(3, "same", "the brow"), (2, "different", ""), (1, "unsure", "")]


def test_draft_note_survives_restart_and_session_expiry_and_skip_requires_confirmation(tab, store, monkeypatch):
    for encounter_id in (1, 2):
        record_sighting(store, encounter_id, ANNA)
    tab.open_page("entries/2")
    tab.press_keys("s", "n", "the brow", Keys.ESCAPE, "j")
    tab.wait_for_dialog().dismiss()
    tab.press_keys("n")
    monkeypatch.setattr("edgeface.console.sessions.SESSION_LIFETIME_SECONDS", 3600)
    tab.restart_server()
    tab.wait_for_text("Your login has ended")
    assert (tab.focused_field, tab.evaluate_js("document.querySelectorAll('main img').length")) == (
        ["note", "the brow"],
        0,
    )
    tab.log_in_again()
    tab.wait_for_text("Your note is still here")
    tab.press_keys("n", Keys.END, " and chin")
    with monkeypatch.context() as patch:
        patch.setattr("edgeface.console.sessions.time", type("FakeTime", (), {"time": lambda: time.time() + 3601}))
        tab.wait_for_text("Your login has ended")
    tab.log_in_again()
    tab.wait_for_text("Your note is still here")
    tab.press_keys("s", Keys.ENTER)
    tab.wait_for_text("Recorded for entry 2")
    tab.press_keys("n", "never mind", Keys.ESCAPE, "q")
    tab.wait_for_dialog().accept()
    tab.wait_for_url("")
    assert (get_verdicts(store), tab.evaluate_js("sessionStorage.length")) == ([(2, "same", "the brow and chin")], 0)


def test_removing_second_ranked_candidate_preserves_entry_and_legal_hold(tab, store):
    record_sighting(store, 1, ALVAREZ, BOB)
    record_sighting(store, 2, BOB)
    retention.place_legal_hold(store, 1, "case 7, not Bob")
    retention.place_legal_hold(store, 2, "case 8")
    tab.open_page("gallery/person?name=Bob")
    tab.find_element("[name=sure]").click()
    person_page_text = tab.text
    tab.click_control("Remove this person")
    tab.wait_for_text("Erased Bob")
    tab.open_page("entries/1")
    assert ("On hold: case 7, not [removed]" in tab.text, "Bob" in tab.browser.page_source) == (True, False)
    assert (tab.evaluate_js("document.querySelector('.shown').naturalWidth"), "Your verdict" in tab.text) == (112, True)
    assert ("entry 1" in person_page_text, "entry 2" in person_page_text) == (False, True)
    assert [record.details["entry"] for record in api.audit_log(store.path, action="release")] == [2]


def test_stale_form_is_rejected_with_changes_and_keeps_only_edited_fields(tab, store):
    second_photo_sha256 = add_photo(store, BOB, "second.jpg")
    tab.open_page("gallery/person?name=Bob")
    tab.find_element("[name=source]").send_keys("the family")
    set_terms(BOB, store.path, expires="2020-01-01T18:30Z")
    tab.click_control("Save")
    tab.wait_for_text("The expiry is now 2020-01-01 18:30:00 UTC. Check the page")
    assert list_people(store.path)[2].source is None
    tab.click_control("Save")
    tab.wait_for_text("Saved.")
    assert [(person.source, person.expires) for person in list_people(store.path)[2:]] == [
        ("the family", "2020-01-01T18:30:00Z")
    ]

    remove_photos(BOB, second_photo_sha256, store.path)
    tab.click_control("Erase")
    tab.wait_for_dialog().accept()
    tab.wait_for_text("Their photos have changed: now 1, with 0 held. Check the page")
    assert [len(person.photos) for person in list_people(store.path)] == [1, 1, 1]


def test_confirmed_second_ranked_candidate_is_shown_first_and_conflict_is_flagged(tab, store, tmp_path):
    record_sighting(store, 1, ANNA, BOB, candidates=(Candidate(1, ANNA, 0.7, 0.0001), Candidate(2, BOB, 0.6, 0.0005)))
    for name in ("ben", "cy"):
        submit_review(store, name, "same", rank=2)
    tab.open_page("entries/1")
    assert (tab.find_element("h1").text, tab.find_element(".odds strong").text) == ("Confirmed as Bob", "1 in 2,000")
    assert list_people(store.path)[2].photos[0].sha256 in tab.find_element("[alt='Enrolled photo']").get_attribute(
        "src"
    )
    record_sighting(store, 1, ALVAREZ, stream="again")
    submit_review(store, "ben", "same", entry_id=2)
    tab.open_page("entries/2")
    assert "already confirmed as Bob" in tab.text
    tab.press_keys("s", Keys.ENTER)
    tab.wait_for_text("confirmed as two different people")
    tab.click_control("See both")
    tab.click_control("entry 1")
    tab.wait_for_text(f"also confirmed as {ALVAREZ}")
    tab.open_page("?show=all")
    assert (tab.text.count("Conflict"), [row["conflicts_with"] for row in tab.export_csv(tmp_path)]) == (2, ["1", "2"])


def test_single_verdict_on_lapsed_entry_is_hidden_from_other_reviewers(tab, store, tmp_path):
    record_sighting(store, 1, ANNA)
    submit_review(store, "ben", "different", note="the left ear")
    retention.set_retention_days(store, 0)
    retention.purge_expired_images(store)
    tab.open_page("entries/1")
    assert ("Verdict hidden" in tab.text, "left ear" in tab.browser.page_source) == (True, False)
    tab.open_page("?show=lapsed")
    assert [(row["first_verdict"], row["first_note"]) for row in tab.export_csv(tmp_path)] == [("hidden", "")]


def test_sightings_and_history_are_filtered_by_person_id_not_by_name(tab, store):
    for encounter_id, names in enumerate([(ANNA,), (ALVAREZ,), (BOB, ANNA)], 1):
        record_sighting(store, encounter_id, *names)
    tab.open_page("gallery/person?name=Anna")
    tab.click_control("Sightings")
    tab.wait_for_text("Review queue")
    assert tab.listed_entry_ids == [3, 1]
    sightings_url = tab.browser.current_url
    tab.open_page("?person=anna")
    assert tab.listed_entry_ids == [3, 2, 1]
    remove_people(ANNA, store.path)
    create_synthetic_gallery(store.path, [ANNA])
    record_sighting(store, 4, ANNA)
    tab.browser.get(sightings_url)
    assert tab.listed_entry_ids == []
    tab.open_page("audit?person=Anna")
    actions_js = "[...document.querySelectorAll('td .tag')].map(tag => tag.innerText)"
    assert tab.evaluate_js(actions_js) == ["enrol"]
    tab.click_control("Show their records")
    assert (tab.evaluate_js(actions_js), "Anna" in tab.find_element("tbody").text) == (["remove", "enrol"], False)


def test_queue_filter_propagates_to_entry_pages_and_csv_export(tab, store, tmp_path):
    for encounter_id, name in enumerate((BOB, ANNA, BOB, ANNA, BOB), 1):
        record_sighting(store, encounter_id, name)
    tab.open_page("")
    tab.press_keys("/", "bob")
    assert [row["entry"] for row in tab.export_csv(tmp_path)] == ["5", "3", "1"]
    tab.find_element("[name=person]").send_keys(Keys.ENTER)
    tab.wait_until(lambda: tab.text and tab.listed_entry_ids == [5, 3, 1])
    assert "token" not in tab.browser.current_url
    for keys, expected_path in (
        ("j" + Keys.ENTER, "entries/5"),
        ("d" + Keys.ENTER, "entries/3"),
        ("j", "entries/1"),
        ("q", ""),
    ):
        tab.press_keys(keys)
        tab.wait_for_url(f"{expected_path}?person=bob")


def test_phone_viewport_has_no_overflow_focusable_filters_and_large_tap_targets(tab, store):
    record_sighting(store, 1, ANNA, mode="replay", source=f"/footage/{'Axon_Body_3_Video_' * 4}X60312345.mp4")
    phone_metrics = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    tab.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone_metrics)
    try:
        tab.open_page("")
        assert tab.evaluate_js(
            "[...document.querySelectorAll('html, .where *')].every(node => node.scrollWidth <= 360)"
        )
        tab.press_keys("/", Keys.TAB, Keys.ENTER, Keys.TAB)
        assert tab.focused_field == ["source", ""]
        tab.open_page("entries/1")
        assert tab.find_element(".strip button").size["width"] >= 44
    finally:
        tab.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_terms_form_reopened_with_back_does_not_revert_concurrent_expiry(tab, store):
    person_url = f"gallery/person?id={list_people(store.path)[0].id}"
    tab.open_page(person_url)
    tab.find_element("[name=expires]").send_keys("01012999")
    tab.click_control("Save")
    tab.wait_for_text("Saved.")
    set_terms(ANNA, store.path, expires="2020-01-01")
    tab.browser.back()
    tab.wait_until(lambda: tab.text and "Saved." not in tab.text)
    tab.find_element("[name=case]").send_keys("7")
    tab.click_control("Save")
    tab.wait_until(lambda: "Saved." in tab.text or "things have changed" in tab.text)
    assert list_people(store.path)[0].expires == "2020-01-01T00:00:00Z"
