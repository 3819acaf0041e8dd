"use strict";

const RETRY_MS = 1000;
const POLL_MS = 2000;
const element = (id) => document.getElementById(id);
// By tab, so that two people can share a browser.
let labeler = sessionStorage.getItem("labeler");
let state = null;
let busy = false;

// The second half of a double click would fall on the next query.
function onClick(target, action) {
  target.addEventListener("click", (event) => event.detail > 1 || action());
}

function button(text, choice) {
  const made = document.createElement("button");
  made.append(document.createElement("kbd"), document.createElement("span"));
  made.firstChild.textContent = choice + 1;
  Object.assign(made.lastChild, { textContent: text, className: "text", dir: "auto" });
  onClick(made, () => choose(choice));
  return made;
}

function show() {
  element("greeting").hidden = Boolean(labeler);
  element("desk").hidden = element("progress").hidden = !state;
  if (!state) return element("name").focus();
  const { query, mine, answered, asked, last } = state;
  element("counts").textContent = `${labeler}: ${mine} labelled. Everyone: ${answered} of ${asked} asked so far.`;
  Object.assign(element("bar"), { max: Math.max(asked, 1), value: answered });
  element("idle").hidden = Boolean(query);
  element("query").hidden = element("skip").disabled = !query;
  element("undo").disabled = last === null;
  element("prompt").textContent = query?.prompt ?? "";
  element("responses").replaceChildren(...(query?.responses ?? []).map(button));
}

// The page moves on only once the server has committed. It counts an action sent twice once.
async function post(action, details) {
  const request = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ labeler, ...details }),
  };
  for (;;) {
    let problem = "The server does not answer.";
    try {
      const response = await fetch(`api/${action}`, request);
      const text = await response.text();
      if (response.status < 500) return { status: response.status, text };
      problem = text;
    } catch {
      // Tried again below.
    }
    element("notice").textContent = `${problem} Trying again: keep this page open.`;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function act(action, details = {}) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  let { status, text } = await post(action, details);
  element("notice").textContent = status === 200 ? "" : text;
  if (status === 404 || status === 409) ({ status, text } = await post("next", {}));
  if (status === 200) state = JSON.parse(text);
  else if (!state) labeler = null;
  show();
  document.body.ariaBusy = busy = false;
}

function choose(choice) {
  if (choice < state?.query?.responses.length) act("label", { query: state.query.id, choice });
}

onClick(element("skip"), () => act("skip", { query: state.query.id }));
onClick(element("undo"), () => act("undo", { query: state.last }));
element("leave").addEventListener("click", () => {
  sessionStorage.removeItem("labeler");
  location.reload();
});
element("greeting").addEventListener("submit", (event) => {
  event.preventDefault();
  labeler = element("name").value;
  sessionStorage.setItem("labeler", labeler);
  act("next");
});
document.addEventListener("keydown", (event) => {
  // A key held down must not label what nobody has read.
  if (!state || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (/^[1-9]$/.test(key)) choose(key - 1);
  if (key === "u") element("undo").click();
  if (key === "s") element("skip").click();
});

setInterval(() => state && !state.query && act("next"), POLL_MS);
show();
if (labeler) act("next");
