// The server renders and escapes all that is shown. This asks for it, and sends the commands.
const POLL_MS = 400;
const token = new URLSearchParams(location.search).get("token");
const $ = (selector) => document.querySelector(selector);
const chosen = { job: "", name: null, index: null, view: "numbers" };
const shown = new Map(); // by element, the markup that it was last given
const tickets = new Map(); // by element, its newest request, so that no older one is shown
let known = {}; // the data attributes of #jobs

function url(path, query = {}) {
  return `${path}?${new URLSearchParams({ token, job: chosen.job, ...query })}`;
}

async function ask(path, query, options) {
  const response = await fetch(url(path, query), options);
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

// Runs a task of the user's, and shows why it has failed.
async function attempt(task) {
  try {
    $("#problem").textContent = "";
    await task();
  } catch (error) {
    $("#problem").textContent = error.message;
  }
}

async function fill(element, path, query) {
  const ticket = {};
  tickets.set(element, ticket);
  element.ariaBusy = "true";
  try {
    const markup = await ask(path, query);
    if (tickets.get(element) === ticket) element.innerHTML = markup;
  } catch (error) {
    if (tickets.get(element) === ticket) element.replaceChildren(); // it may be another job's
    throw error;
  } finally {
    if (tickets.get(element) === ticket) element.ariaBusy = "false";
  }
  for (const entry of document.querySelectorAll(".entry")) {
    entry.ariaCurrent = String(entry.dataset.name === chosen.name);
  }
}

const showTree = () => fill($("#tree"), "tree", { search: $("#search").value });

async function showValue() {
  if (chosen.name === null) return;
  const { name, index, view } = chosen;
  await fill($("#value"), "value", index === null ? { name, view } : { name, view, index });
  const frame = $("#value iframe:not([src])");
  if (frame) frame.src = url("heat-map", { name: chosen.name, index: frame.dataset.index });
}

async function refresh() {
  const asked = chosen.job;
  const fresh = new DOMParser().parseFromString(await ask("state"), "text/html");
  if (asked !== chosen.job) return;
  for (const part of [...fresh.body.children]) {
    const old = document.getElementById(part.id);
    // A click needs its button to stay until it is released.
    if (shown.get(part.id) !== part.outerHTML && !old.matches(":active")) {
      shown.set(part.id, part.outerHTML);
      old.replaceWith(part);
    }
  }
  const before = known;
  known = { ...$("#jobs").dataset };
  const { status } = known;
  const connected = status === "held" || status === "running";
  for (const element of document.querySelectorAll("[data-needs]")) {
    const { needs } = element.dataset;
    if (needs === "job") element.hidden = status === "none";
    else element.disabled = needs === "connected" ? !connected : needs !== status;
  }
  if (known.job !== before.job || known.listed !== before.listed) {
    if (known.job) attempt(showTree);
  }
  if (known.job !== before.job || known.hold !== before.hold || status !== before.status) {
    attempt(showValue);
  }
}

async function command(fields) {
  await ask("do", { job: known.job ?? "" }, { method: "POST", body: new URLSearchParams(fields) });
  await refresh();
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const fields = new FormData(event.target, event.submitter);
  if (event.target.id === "slice") {
    Object.assign(chosen, Object.fromEntries(fields));
    attempt(showValue);
  } else {
    attempt(() => command(fields));
  }
});

document.addEventListener("click", (event) => {
  const data = event.target.closest("button")?.dataset ?? {};
  if ("name" in data) {
    Object.assign(chosen, { name: data.name, index: null });
    attempt(showValue);
  } else if ("unwatch" in data) {
    attempt(() => command({ action: "unwatch", ...(data.unwatch && { name: data.unwatch }) }));
  } else if ("choose" in data) {
    chosen.job = data.choose;
    attempt(refresh);
  }
});

document.addEventListener(
  "toggle",
  ({ target }) => {
    if (!target.open) return;
    attempt(() => fill(target.lastElementChild, "tree", { folder: target.dataset.folder }));
  },
  true, // this event does not bubble
);

$("#search").addEventListener("input", () => attempt(showTree));

(async () => {
  for (let isLost = false; ; ) {
    try {
      await refresh();
      if (isLost) $("#problem").textContent = "";
      isLost = false;
    } catch (error) {
      isLost = true;
      $("#problem").textContent = `The debugger does not answer. ${error.message}`;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
})();
