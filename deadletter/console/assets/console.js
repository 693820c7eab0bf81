// Keeps the page current. The server renders and escapes all markup, and says in data-every
// how soon to ask again, or 0 for never.
"use strict";

// Nodes with the same key stand for the same thing, so a focused link or a ticked box never comes to mean another.
const keyOf = (node) => JSON.stringify([node.nodeName, node.id, ...["data-key", "href", "name"].map((name) => node.getAttribute?.(name))]);

// update changes only what differs, which leaves focus, typed text and ticked boxes alone.
function update(node, next) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== next.nodeValue) node.nodeValue = next.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...next.getAttributeNames()])) {
    if (name === "open") continue; // the visitor's choice
    if (!next.hasAttribute(name)) node.removeAttribute(name);
    else if (node.getAttribute(name) !== next.getAttribute(name)) node.setAttribute(name, next.getAttribute(name));
  }
  const unused = Map.groupBy(node.childNodes, keyOf);
  const children = [...next.childNodes].map((child) => {
    const kept = unused.get(keyOf(child))?.shift();
    if (kept) update(kept, child);
    return kept ?? child;
  });
  [...unused.values()].flat().forEach((child) => child.remove());
  children.forEach((child, i) => node.childNodes[i] === child || node.insertBefore(child, node.childNodes[i] ?? null));
}

async function refresh() {
  // Not location.href: fetch refuses a URL that holds a password.
  const url = location.origin + location.pathname + location.search;
  const response = await fetch(url, { headers: { "Millpond-Refresh": "1" }, signal: AbortSignal.timeout(15000) });
  const next = new DOMParser().parseFromString(await response.text(), "text/html").body;
  if (!next.dataset.every) throw new Error("the answer is not the console's");
  // Moving a button while it is pressed would swallow the click.
  if (document.querySelector("a:active, button:active, input:active")) return;
  const focused = document.activeElement;
  update(document.body, next);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // a node that moves loses it
}

async function keepCurrent() {
  while (Number(document.body.dataset.every)) {
    await new Promise((resolve) => setTimeout(resolve, Number(document.body.dataset.every)));
    if (!document.hidden) await refresh().catch(() => document.body.classList.add("disconnected"));
  }
}

keepCurrent();

// Back may bring a page with text in its boxes that was never applied to it.
addEventListener("pageshow", (event) => event.persisted && document.getElementById("filter")?.reset());

addEventListener("change", ({ target }) => {
  const boxes = [...document.querySelectorAll("[form=chosen]")];
  if (target.id === "choose-all") boxes.forEach((box) => (box.checked = target.checked));
  else if (boxes.includes(target)) document.getElementById("choose-all").checked = boxes.every((box) => box.checked);
});
