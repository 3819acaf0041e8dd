"use strict";
// Builds the elements of a query, from the server's blocks and pieces. Every text goes in as text.

function node(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function visible(text) {
  return /[^\s\p{Cf}]/u.test(text) ? text : ""; // The style sheet marks an empty one.
}

function textNode(kind, ...children) {
  const made = node("div", `text ${kind}`, ...children);
  made.dir = "auto";
  return made;
}

function partNodes({ kind, title, text }) {
  return [title && node("div", "kind", title), textNode(kind, visible(text))].filter(Boolean);
}

// A prompt of one plain text needs no role.
function promptNodes(turns) {
  if (turns.length === 1 && turns[0].parts.length === 1) return partNodes(turns[0].parts[0]);
  return turns.map(({ role, title, parts }) => {
    const made = node("div", "turn", node("div", "role", title), ...parts.flatMap(partNodes));
    made.dataset.role = role;
    return made;
  });
}

function responseNode(text, { pieces, is_code, same_as }, choice) {
  const spans = pieces.map(([kind, piece]) => node("span", kind, piece));
  const kind = visible(text) ? (is_code ? "code" : "") : "blank";
  const twin = same_as !== null && node("div", "twin", `The same text as ${same_as + 1}.`);
  const button = node("button", "", node("kbd", "", `${choice + 1}`));
  button.ariaLabel = `Pick response ${choice + 1}`;
  return node("div", "response", button, node("div", "", textNode(kind, ...spans), twin));
}
