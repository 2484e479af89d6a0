// Form submission, thumbnails and keyboard shortcuts, and the helpers that the other scripts use.
// Every page also works without JavaScript.
"use strict";

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const getById = (id) => document.getElementById(id);
const FIELD_SELECTOR = "textarea, select, input:not([type=radio], [type=checkbox], [type=hidden])";
// A shortcut that leaves the page is delayed, in case its key is only the first letter of a typed word.
const NAVIGATION_DELAY_MS = 250;

// Display `text` to explain why a key or a click had no effect. An empty `text` hides the hint.
function setHint(text = "") {
  Object.assign(getById("hint"), { textContent: text, hidden: !text });
}

// A rejected form is rendered at its POST URL, which cannot be reloaded, so the page's own URL replaces it.
history.replaceState(null, "", document.body.dataset.address.replace(/\?$/, ""));

function showImage(carousel, thumbnail) {
  carousel.querySelector(".shown").setAttribute("src", thumbnail.getAttribute("src"));
}

function showNextImage(carousel) {
  const thumbnails = queryAll(".strip img", carousel);
  const index = thumbnails.findIndex((thumbnail) => thumbnail.src === carousel.querySelector(".shown").src);
  if (thumbnails.length) showImage(carousel, thumbnails[(index + 1) % thumbnails.length]);
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest(".strip button");
  if (button) showImage(button.closest(".album"), button.querySelector("img"));
});

const DOUBLE_SUBMIT_WINDOW_MS = 5000; // A second submission within this time is a double click, not a retry.
let lastSubmitTime = -Infinity;

document.addEventListener("submit", (event) => {
  const { target: form, submitter, timeStamp } = event;
  const isDuplicate = timeStamp - lastSubmitTime < DOUBLE_SUBMIT_WINDOW_MS;
  if (form.method !== "post" || submitter?.matches("[data-download]")) return;
  if (form.matches("[data-closed]")) setHint("This form has been overtaken by a change, so it was not sent.");
  if (isDuplicate || form.matches("[data-closed]") || (form.dataset.confirm && !confirm(form.dataset.confirm))) {
    event.preventDefault();
  } else lastSubmitTime = timeStamp;
});
addEventListener("pageshow", () => (lastSubmitTime = -Infinity));

document.addEventListener("change", ({ target }) => {
  if (target.dataset.most) {
    const totalBytes = [...target.files].reduce((sum, file) => sum + file.size, 0);
    target.setCustomValidity(totalBytes > target.dataset.most ? "These photos are too large to send together." : "");
  }
  if (target.matches(".filters select")) target.form.requestSubmit();
});

// Return the function that handles `key` on this page, or undefined if `key` is not a shortcut.
function getShortcutAction(key) {
  const control = queryAll("[data-shortcut]").find((element) => element.dataset.shortcut === key);
  const rows = queryAll("a.row");
  if (control?.matches("a")) return () => (navigationTimer = setTimeout(() => control.click(), NAVIGATION_DELAY_MS));
  if (control) return () => (control.focus(), control.type === "radio" && control.click());
  if (rows.length && (key === "j" || key === "k")) {
    return () => rows[Math.max(rows.indexOf(document.activeElement) + (key === "j" ? 1 : -1), 0)]?.focus();
  }
  if (getById("entry") && (key === "l" || key === "e")) {
    return () => queryAll(`.compare figure:${key === "l" ? "first" : "last"}-child .album`).forEach(showNextImage);
  }
}

let navigationTimer;

document.addEventListener("keydown", () => clearTimeout(navigationTimer), { capture: true });
addEventListener("keydown", (event) => {
  const { target } = event;
  const key = event.key?.toLowerCase();
  if (key === "escape") return target.blur();
  if (event.defaultPrevented || target.matches(FIELD_SELECTOR) || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = key === "enter" && target.matches("input.more") ? () => target.click() : getShortcutAction(key);
  if (!action) return;
  event.preventDefault();
  action();
});

// An excerpt is rendered on request, which can fail. Its URL then returns an error page that gives the cause.
document.addEventListener(
  "error",
  async ({ target }) => {
    if (!target.matches?.("video")) return;
    const errorPage = new DOMParser().parseFromString(await (await fetch(target.src)).text(), "text/html");
    setHint(errorPage.querySelector("main .notice.error")?.textContent ?? "This browser cannot play the excerpt.");
  },
  { capture: true },
);
