// Live updates of the elements that are marked `data-live`. The operator's input and focus are preserved.
"use strict";

// Return whether `root` contains a field that is focused or edited.
const isInUse = (root) =>
  queryAll("textarea, input:not([type=hidden])", root).some((field) => {
    // The server returns a rejected note as the field's default value, so any text in the note is unsaved.
    const savedValue = field.id === "note" ? "" : field.defaultValue;
    const isEdited = field.checked || (field.matches(FIELD_SELECTOR) && field.value !== savedValue);
    return field === document.activeElement || isEdited;
  });

// These Idiomorph callbacks return false for the nodes and attributes that hold the operator's input.
const MORPH_CALLBACKS = {
  beforeNodeMorphed(oldNode, newNode) {
    if (!oldNode.matches?.(".shown")) return !oldNode.matches?.(FIELD_SELECTOR);
    // The selected image stays displayed for as long as it is among the thumbnails.
    return !queryAll("img", newNode.parentNode).some(
      (image) => image.getAttribute("src") === oldNode.getAttribute("src"),
    );
  },
  beforeAttributeUpdated: (name) => name !== "checked" && name !== "open",
};

function updateElement(element, newElement) {
  // An obsolete form is disabled but not removed while it is in use, or further typing would trigger shortcuts.
  const obsoleteForm = queryAll("form[id]", element).find(
    (form) => isInUse(form) && !newElement.querySelector(`#${form.getAttribute("id")}`),
  );
  if (obsoleteForm) obsoleteForm.dataset.closed = "";
  else Idiomorph.morph(element, newElement, { callbacks: MORPH_CALLBACKS });
}

// Remove all faces from the screen after the session has ended or the page's subject has been removed.
// The page is reloaded unless a form is in use, in which case `notice` is displayed.
function invalidatePage(notice) {
  if (!queryAll("main form[method=post]").some(isInUse)) return location.assign(document.body.dataset.address);
  document.body.dataset.follow = "";
  eventSource?.close();
  for (const mediaElement of queryAll("main img, main video")) mediaElement.remove();
  for (const form of queryAll("main form")) form.dataset.closed = "";
  getById("offline").hidden = true;
  notice.hidden = false;
}

let isRefreshing = false;
let isStale = false;

// Refetch the page and update its live elements. Calls that arrive during a refresh are coalesced into one more.
async function refreshPage() {
  isStale = true;
  if (isRefreshing) return;
  isRefreshing = true;
  try {
    while (isStale) {
      isStale = false;
      const { address: refreshUrl, seen: digests } = document.body.dataset;
      const response = await fetch(refreshUrl, { headers: { "X-Refresh": digests } });
      if ([401, 403, 404].includes(response.status)) {
        return invalidatePage(getById(response.status === 401 ? "ended" : "gone"));
      }
      if (!response.ok) throw new Error(response.statusText);
      const newPage = new DOMParser().parseFromString(await response.text(), "text/html");
      const focusedElement = document.activeElement;
      for (const element of queryAll("[data-live]")) updateElement(element, newPage.getElementById(element.id));
      if (focusedElement !== document.activeElement) focusedElement.focus({ preventScroll: true });
      document.title = newPage.title;
      getById("offline").hidden = true;
      document.dispatchEvent(new Event("refreshed"));
      await new Promise((resolve) => setTimeout(resolve, 200));
    }
  } catch {
    getById("offline").hidden = false;
    setTimeout(refreshPage, 2000);
  } finally {
    isRefreshing = false;
  }
}

let eventSource;

// Reopen the event stream. A hidden tab only closes it, because browsers allow just six connections per host.
function subscribeToChanges() {
  eventSource?.close();
  const eventTypes = document.body.dataset.follow.split(" ").filter(Boolean);
  if (document.hidden || !eventTypes.length) return;
  const connection = (eventSource = new EventSource("/stream"));
  for (const eventType of eventTypes) connection.addEventListener(eventType, refreshPage);
  connection.onerror = () => {
    connection.close();
    setTimeout(() => {
      if (eventSource !== connection) return;
      refreshPage();
      subscribeToChanges();
    }, 1000);
  };
}

document.addEventListener("visibilitychange", subscribeToChanges);
addEventListener("pagehide", () => eventSource?.close());
addEventListener("pageshow", subscribeToChanges);
// A hidden tab polls instead, so that the entry count in its title stays current.
setInterval(() => document.hidden && document.body.dataset.follow && refreshPage(), 10000);
