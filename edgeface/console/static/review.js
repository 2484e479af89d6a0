// The entry page's verdict form: protection against accidental verdicts, and persistence of the draft note.
"use strict";

const TYPING_TIMEOUT_MS = 2000; // Typing outside the note is considered finished after this long with no key.
const WORD_KEY_INTERVAL_MS = 1000; // Keys that are pressed within this time of each other may form one word.
// This matches the keys that insert or delete text. "Dead" and "Process" keys compose a character.
const TEXT_KEY_PATTERN = /^(.|backspace|delete|dead|process)$/u;

// A draft note stays in sessionStorage until it is recorded, so it survives a reload, a new login and a restart.
const getDraftKey = (entryId) => `note ${entryId} by ${document.body.dataset.operator}`;
for (const notice of queryAll("[data-recorded]")) sessionStorage.removeItem(getDraftKey(notice.dataset.recorded));
document.querySelector(".who").addEventListener("submit", () => sessionStorage.clear());

// Restore the note from `draftKey`, save each edit there, and ask for confirmation before a link discards it.
function persistDraftNote(draftKey) {
  if (getById("note") && !getById("note").value && sessionStorage.getItem(draftKey)) {
    getById("note").value = sessionStorage.getItem(draftKey);
    setHint("Your note is still here, but no verdict has been recorded with it.");
  }
  document.addEventListener("input", ({ target }) => {
    if (!target.closest("#review")) return;
    if (target.id === "note") sessionStorage.setItem(draftKey, target.value);
    // The previous entry's "Recorded" notice could be mistaken for this entry's. `visibility` avoids a layout shift.
    for (const notice of queryAll("[data-recorded]")) notice.style.visibility = "hidden";
    setHint();
  });
  document.addEventListener("click", (event) => {
    if (!event.target.closest("a[data-shortcut]") || !getById("note")?.value.trim()) return;
    if (confirm("Your note has not been recorded. Discard it and leave this entry?")) {
      sessionStorage.removeItem(draftKey);
    } else event.preventDefault();
  });
}

// Install the listeners that submit on Enter, and that clear a verdict which is outdated or was typed by accident.
function installVerdictGuard() {
  const getSelectedVerdict = () => document.querySelector("#review [name=verdict]:checked");
  const clearVerdict = () => getSelectedVerdict() && (getSelectedVerdict().checked = false);
  const getEvidence = () => getById("review")?.elements.evidence.value;

  // A verdict applies only to the images that were displayed when it was selected.
  let displayedEvidence = getEvidence();
  document.addEventListener("refreshed", () => {
    if (displayedEvidence !== getEvidence()) clearVerdict();
    displayedEvidence = getEvidence();
  });

  // Keys that form words outside the note are not shortcuts, and neither are the keys that follow them.
  let lastIgnoredKeyTime = -Infinity;
  let recentKeys = []; // Each of these keys came within WORD_KEY_INTERVAL_MS of the previous one.
  let lastKeyTime = -Infinity;
  const resetTypingState = () => void ((lastIgnoredKeyTime = -Infinity), (recentKeys = []));
  document.addEventListener("pointerdown", resetTypingState);

  const isVerdictKey = (key) => queryAll("#review [name=verdict]").some((radio) => radio.dataset.shortcut === key);

  // A verdict key is a shortcut only alone or before N, which focuses the note.
  // For example, "sees" is typing although each of its letters is a shortcut.
  function isTyping(key) {
    if (/^\p{L}$/u.test(key) && !getShortcutAction(key)) return true;
    return recentKeys.length > 1 && recentKeys.some(isVerdictKey) && !(recentKeys.length === 2 && key === "n");
  }

  function ignoreKey(event) {
    lastIgnoredKeyTime = event.timeStamp;
    event.preventDefault();
    clearVerdict();
    setHint(
      "You are typing outside the note, so those keys were ignored and no verdict is chosen. Press Esc to go on.",
    );
  }

  document.addEventListener("keydown", (event) => {
    const { target, timeStamp } = event;
    const key = event.key?.toLowerCase() ?? "";
    const hasModifier = event.ctrlKey || event.metaKey;
    const isOutsideField = !target.matches(FIELD_SELECTOR);
    if (key === "escape") return resetTypingState();
    if (!isOutsideField || timeStamp - lastKeyTime > WORD_KEY_INTERVAL_MS) recentKeys = [];
    if (isOutsideField && !hasModifier && !event.altKey && TEXT_KEY_PATTERN.test(key)) {
      if (!event.repeat) recentKeys.push(key);
      lastKeyTime = timeStamp;
      if (timeStamp - lastIgnoredKeyTime < TYPING_TIMEOUT_MS || isTyping(key)) ignoreKey(event);
    } else if (target.type === "radio" && (key === "arrowdown" || key === "arrowup")) {
      event.preventDefault();
      scrollBy(0, key === "arrowdown" ? 40 : -40);
    } else if (key === "enter" && getById("review") && shouldSubmitOnEnter(target, hasModifier)) {
      event.preventDefault();
      if (event.repeat) return; // An auto-repeating Enter must not also submit the next entry's form.
      // Enter after a word such as "eel" is typing, even if a verdict was selected before the word.
      if (recentKeys.length > 1) ignoreKey(event);
      else if (getSelectedVerdict()) getById("review").requestSubmit();
      else setHint("Nothing was recorded: choose a verdict first.");
    }
  });

  // Enter keeps its default action in a field, on a link and on a button, except on a thumbnail that was clicked.
  function shouldSubmitOnEnter(target, hasModifier) {
    if (target.id === "note") return hasModifier;
    if (target.matches(".strip button")) return Boolean(getSelectedVerdict());
    return target.id === "record" || !target.matches(`${FIELD_SELECTOR}, a, button, summary`);
  }
}

if (getById("entry")) {
  persistDraftNote(getDraftKey(getById("entry").dataset.number));
  installVerdictGuard();
}
