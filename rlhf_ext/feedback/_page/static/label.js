"use strict";

const RETRY_MS = 1000;
const POLL_MS = 2000;
const SLOW_MS = 1500; // A request that takes longer is shown as unanswered.
const GIVE_UP_MS = 70000; // Past the server's own limit, so that no two tries overlap.
const READING_MS = 500; // Nobody has read a query in less.
const DRAG_PIXELS = 5;
const DOUBLE_CLICK_MS = 400;
const UNSENT = "unsent ";
const FINISHED = "All the labels that the run wants are in. The work is done: thank you!";
const ENOUGH = "The run has all the labels that it needs. The rest are second opinions, from other people. Thank you!";
const NO_ANSWER = "The server does not answer.";
// By the run's state: what it is doing, and what to expect when there is no query.
const RUN = {
  waiting: ["The run is waiting for labels.", "The open queries need other people."],
  working: ["The run is working.", "New queries will appear here."],
  stopped: ["The run has stopped. Labels are kept for when it resumes.", "There are no more until then."],
  done: ["The run is done. Further labels are kept, but it will not use them.", "No more will come. Thank you!"],
};

const element = (id) => document.getElementById(id);
// By tab, so that two people can share a browser.
let labeler = sessionStorage.getItem("labeler");
// A duplicated tab gets a copy of the storage, made while its page was open. A reload closes it first.
if (sessionStorage.getItem("open")) for (const name of ["tab", "picks"]) sessionStorage.removeItem(name);
addEventListener("pageshow", () => sessionStorage.setItem("open", "yes"));
addEventListener("pagehide", () => sessionStorage.removeItem("open"));
const tab = sessionStorage.getItem("tab") ?? randomKey();
sessionStorage.setItem("tab", tab);
// This tab's picks and skips that stand, oldest first.
const picks = JSON.parse(sessionStorage.getItem("picks") ?? "[]");
let state = null;
let pending = null; // What is being saved, in words.
let polling = false;
let offline = false;
let actions = 0;
let shown = { id: null, instructions: null, at: 0 };
let undoneAt = -Infinity;

// Not randomUUID, which plain HTTP has only on loopback.
function randomKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

function say(text) {
  element("notice").textContent = text;
}

// The second half of a double click would fall on the next query.
function onClick(target, action) {
  target.addEventListener("click", (event) => event.detail > 1 || action(event));
}

// A response is picked by a click anywhere on it, but not by one that selects words or clears them.
function pickable(response, choice) {
  let press = null;
  let timer = null;
  response.addEventListener("pointerdown", ({ clientX, clientY, pointerType }) => {
    clearTimeout(timer);
    press = { clientX, clientY, pointerType, hadSelection: !getSelection().isCollapsed };
  });
  onClick(response, ({ target, clientX, clientY }) => {
    const moved = press && Math.hypot(clientX - press.clientX, clientY - press.clientY) > DRAG_PIXELS;
    const selects = moved || press?.hadSelection || !getSelection().isCollapsed;
    // A mouse's click on the words may be the first of two that select one.
    const waits = press?.pointerType === "mouse" && target.closest(".text");
    press = null;
    if (selects && !target.closest("button")) return;
    if (waits) timer = setTimeout(() => response.isConnected && choose(choice), DOUBLE_CLICK_MS);
    else choose(choice);
  });
  return response;
}

function showQuery(query) {
  Object.assign(shown, { id: query?.id, at: performance.now() });
  if (!query) return element("responses").replaceChildren();
  const prompt = element("prompt");
  prompt.replaceChildren(...promptNodes(query.turns));
  const responses = query.responses.map((text, i) => responseNode(text, query.marked[i], i));
  element("responses").replaceChildren(...responses.map(pickable));
  // A conversation opens at its last turn, which is what the responses answer.
  prompt.scrollTop = query.turns.length > 1 ? prompt.lastChild.offsetTop : 0;
  element("earlier").textContent = prompt.scrollTop ? "Scroll up in the box for the earlier turns." : "";
  scrollTo(0, 0);
  if (query.turns.length > 1) prompt.scrollIntoView({ block: "nearest" });
}

function idleText({ given, total, enough, run }) {
  if (total > 0 && given === total) return FINISHED;
  if (enough) return ENOUGH;
  return `There is nothing for you to label. ${RUN[run][1]}`;
}

function hintText({ query, verb }) {
  const kinds = new Set(query?.marked.flatMap(({ pieces }) => pieces.map(([kind]) => kind)));
  const target = query?.turns.length > 1 ? "the last turn" : "this prompt";
  const sentences = [`Each text below ${verb} ${target}. Click the best, or press its number.`];
  if (kinds.has("shared")) sentences.push("A start that they share is grey.");
  if (["space", "tab", "newline", "hidden"].some((kind) => kinds.has(kind))) {
    sentences.push("Some differ only in their spaces, which are marked.");
  }
  return sentences.join(" ");
}

function show() {
  document.body.ariaBusy = Boolean(pending);
  element("greeting").hidden = Boolean(labeler);
  for (const id of ["desk", "progress", "controls"]) element(id).hidden = !state;
  if (!state) return element("name").focus();
  const { query, mine, left, given, total, run, instructions } = state;
  element("counts").textContent = `\u2068${labeler}\u2069: ${mine} labelled, ${left} left. Everyone: ${given} of ${total}.`;
  Object.assign(element("bar"), { max: Math.max(mine + left, 1), value: mine + left ? mine : 1 });
  element("run").textContent = RUN[run][0];
  element("idle").textContent = query ? "" : idleText(state);
  element("instructions").textContent = instructions;
  if (shown.instructions !== state.instructions_id) {
    // They may be scrolled out of sight, and must be read before the next pick.
    if (shown.instructions !== null) say("The instructions have changed.");
    Object.assign(shown, { instructions: state.instructions_id, at: performance.now() });
    scrollTo(0, 0);
  }
  element("hint").textContent = hintText(state);
  element("query").hidden = !query;
  if (query?.id !== shown.id) showQuery(query);
  const frozen = Boolean(pending) || offline;
  for (const one of document.querySelectorAll("#responses button, #leave")) one.disabled = frozen;
  element("skip").disabled = frozen || !query;
  element("undo").disabled = frozen || !picks.length;
}

// Returns the status and the text, or status 0 if there is no answer. Calls `slow` if it is late.
async function send(action, details, slow) {
  const timer = setTimeout(slow, SLOW_MS);
  try {
    const response = await fetch(`api/${action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ labeler, ...details }),
      signal: AbortSignal.timeout(GIVE_UP_MS),
    });
    return { status: response.status, text: await response.text() };
  } catch {
    return { status: 0, text: NO_ANSWER };
  } finally {
    clearTimeout(timer);
  }
}

// The page moves on only once the server has committed. It counts an action sent twice once.
async function deliver(action, details = {}) {
  const waiting = (problem) => say(`${problem} Still trying to ${pending}.`);
  for (;;) {
    const reply = await send(action, details, () => waiting(NO_ANSWER));
    // A new token is a cookie for all tabs, once its address is opened in any.
    if (reply.status && reply.status < 500 && reply.status !== 401) return reply;
    waiting(reply.text);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Keeps an action in the browser until the server has it, so that a reload sends it again.
async function commit(unsent) {
  const { action, details } = unsent;
  localStorage.setItem(UNSENT + details.key, JSON.stringify(unsent));
  const reply = await deliver(action, details);
  // An undo that is refused would be refused again, and must not stand in the way of earlier ones.
  if (unsent.tab === tab && (reply.status === 200 || action === "undo")) {
    const event = details.event ?? JSON.parse(reply.text).event;
    if (picks.at(-1)?.event === event) picks.pop();
    if (action !== "undo") picks.push({ event, query: details.query, text: unsent.text });
    sessionStorage.setItem("picks", JSON.stringify(picks));
  }
  localStorage.removeItem(UNSENT + details.key);
  return reply;
}

// Sends what an earlier page could not, and then shows a query.
async function start() {
  pending = "save an earlier pick";
  let refusal = "";
  for (const [name, unsent] of Object.entries(localStorage)) {
    if (!name.startsWith(UNSENT)) continue;
    const { status, text } = await commit(JSON.parse(unsent));
    if (status !== 200) refusal = text;
  }
  pending = null;
  say(refusal);
  if (labeler) await act("next", {}, "get a query", refusal);
  else show();
}

async function act(action, { text: picked, ...given }, inWords, success = "") {
  pending = inWords;
  actions += 1;
  show();
  const details = { ...given, labeler, key: randomKey() };
  let { status, text } = await (action === "next" ? deliver(action) : commit({ action, details, tab, text: picked }));
  const notice = status === 200 ? success : text;
  if (status === 404 || status === 409) ({ status, text } = await deliver("next"));
  if (status === 200) state = JSON.parse(text);
  else if (!state) labeler = null;
  pending = null;
  offline = false;
  say(notice);
  show();
  // Off any button, which Space or Enter would press again.
  document.activeElement.blur();
  element(state ? "prompt" : "name").focus({ preventScroll: true });
}

// Whether a key or a click counts, given when the page last changed for it. If not, says why.
function counts(since) {
  if (pending) say(`That did not count: still trying to ${pending}.`);
  else if (offline) say(`That did not count. ${NO_ANSWER}`);
  else if (performance.now() - since < READING_MS) say("That came too soon after the last, and did not count.");
  else return true;
  return false;
}

function choose(choice) {
  if (!(choice < state.query?.responses.length) || !counts(shown.at)) return;
  const { id: query, responses } = state.query;
  const details = { query, choice, instructions: shown.instructions, text: responses[choice] };
  act("label", details, `save your pick of ${choice + 1}`);
}

function skip() {
  if (state.query && counts(shown.at)) act("skip", { query: state.query.id, instructions: shown.instructions }, "save your skip");
}

async function undo() {
  if (!counts(undoneAt)) return;
  if (!picks.length) return say("There is nothing to take back: Undo is for the picks made in this tab.");
  const { query, event, text } = picks.at(-1);
  const letters = [...(visible(text ?? "").trim() || "(blank)")];
  const start = letters.slice(0, 60).join("") + (letters.length > 60 ? "…" : "");
  const what = text === undefined ? "your skip" : `your pick “\u2068${start}\u2069”`;
  await act("undo", { query, event }, "undo", `Took back ${what}.`);
  undoneAt = performance.now();
}

// With a query open it asks only for the status, so that a forgotten tab does not hold the query.
async function poll() {
  if (!state || pending || polling) return;
  polling = true;
  const before = actions;
  const connected = (is, problem) => {
    if (actions !== before) return;
    if (!is || offline) say(is ? "" : `${problem} Trying again.`);
    offline = !is;
    show();
  };
  const { status, text } = await send(state.query ? "status" : "next", {}, () => connected(false, NO_ANSWER));
  if (status === 200 && actions === before) Object.assign(state, JSON.parse(text));
  connected(status === 200, text);
  polling = false;
}

onClick(element("skip"), skip);
onClick(element("undo"), undo);
element("leave").addEventListener("click", async () => {
  pending = "free your query";
  actions += 1;
  show();
  await deliver("leave");
  sessionStorage.clear();
  location.reload();
});
element("greeting").addEventListener("submit", (event) => {
  event.preventDefault();
  labeler = element("name").value;
  sessionStorage.setItem("labeler", labeler);
  act("next", {}, "get a query");
});
document.addEventListener("keydown", (event) => {
  // A key held down must not label what nobody has read.
  if (!state || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  // By its place where it types something else: digits on AZERTY, or letters on a Russian layout.
  const place = /^(?:Digit|Key)(.)$/.exec(event.code)?.[1] ?? "";
  const key = (/^[a-z0-9]$/i.test(event.key) ? event.key : place).toLowerCase();
  if (/^[1-9]$/.test(key)) choose(key - 1);
  if (key === "u") undo();
  if (key === "s") skip();
});

setInterval(poll, POLL_MS);
show();
start();
