// Keeps each element with a data-live URL current. The server renders and escapes the
// markup, and ends the polling by answering with an element that has no data-live.
"use strict";

async function follow(element) {
  let shown;
  while (element.dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, Number(element.dataset.every)));
    if (document.hidden) continue;
    try {
      // Not relative to the document: fetch refuses a URL that holds a password.
      const url = location.origin + location.pathname + element.dataset.live;
      const response = await fetch(url, { signal: AbortSignal.timeout(15000) });
      const markup = await response.text();
      const next = new DOMParser().parseFromString(markup, "text/html").getElementById(element.id);
      if (!response.ok || !next) throw new Error(response.statusText);
      // Replacing a button while it is pressed would swallow the click.
      if (markup !== shown && !element.matches(":active")) {
        element.replaceWith(next);
        [element, shown] = [next, markup];
      }
      element.classList.remove("stale");
    } catch {
      element.classList.add("stale");
    }
  }
}

document.querySelectorAll("[data-live]").forEach(follow);
