// The conversation, and the controls around it.

import { fetchModelName, streamChat } from "./api.js";
import { askForKey, editSettings, samplingOptions, settings } from "./settings.js";
import { thisTab } from "./storage.js";
import { Turn } from "./turn.js";

const UNAUTHORIZED = 401;
const NEAR_END_PIXELS = 4;

const $ = (id) => document.getElementById(id);
const [box, scroller] = [$("message"), $("scroller")];

const turns = [];
const undrawn = new Set();
let running = null;  // The AbortController of the reply that is being written.
let following = true;  // False while the reader has scrolled up.
let lastScrollTop = 0;

function push(turn) {
  turns.push(turn);
  $("turns").append(turn.node);
  following = true;
  redraw(turn);
}

function pop() {
  turns.at(-1).node.remove();
  return turns.pop();
}

function redraw(turn) {
  if (!undrawn.size) requestAnimationFrame(drawFrame);
  undrawn.add(turn);
}

function drawFrame() {
  for (const turn of undrawn) turn.draw();
  undrawn.clear();
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function setDraft(text) {
  box.value = text;
  fitBox();
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop")) focusBox();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function focusBox() {
  // On a phone, this would cover the reply with the keyboard.
  if (!isTouchScreen()) box.focus();
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

function send() {
  const question = box.value;
  if (running || !question.trim()) return;
  setDraft("");
  ask(question, () => setDraft([question, box.value].filter(Boolean).join("\n\n")));
}

function regenerate() {
  if (running) return;
  const previous = pop();
  focusBox();
  ask(previous.question, () => push(previous));
}

/** `undo` gives back what the question replaced, if no reply comes. */
async function ask(question, undo) {
  const system = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  const history = turns.flatMap((turn) => turn.messages);
  const messages = [...system, ...history, { role: "user", content: question }];
  const turn = Object.assign(new Turn({ question }), { busy: true });
  setRunning(new AbortController());
  const { signal } = running;
  $("error").textContent = "";
  $("announcer").textContent = "Replying";
  push(turn);
  let failure;
  try {
    // Asked each time, since the server may have restarted with another model.
    const request = { model: await showModel(signal), messages, ...samplingOptions() };
    await turn.receive(streamChat(request, settings.key, signal), () => redraw(turn));
  } catch (error) {
    turn.note = signal.aborted ? "Stopped" : "Unfinished";
    failure = error;
  }
  turn.busy = false;
  setRunning(null);
  if (!turns.includes(turn)) return;  // A new chat was started.
  if (failure && turn.isEmpty) {
    pop();
    undo();
  }
  redraw(turn);
  // After the frame that draws the last words.
  requestAnimationFrame(() => {
    $("announcer").textContent = failure ? turn.note : turn.node.querySelector(".answer").innerText;
  });
  if (failure && !signal.aborted) report(failure);
}

async function showModel(signal) {
  const name = await fetchModelName(settings.key, signal);
  Object.assign($("model"), { title: name, textContent: name.split("/").at(-1) || name });
  return name;
}

async function report(failure) {
  const isChatFull = failure.code === "context_length_exceeded" && turns.length;
  const advice = isChatFull ? " Earlier turns count too, so a new chat has more room." : "";
  $("error").textContent = failure.message + advice;
  if (failure.status === UNAUTHORIZED && (await askForKey())) connect();
}

function connect() {
  $("error").textContent = "";
  showModel().catch(report);
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
box.addEventListener("input", fitBox);
box.addEventListener("keydown", (event) => {
  // Safari marks the Enter that ends a composition only by this key code.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || isTouchScreen()) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !$("settings").open) running?.abort();
});
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const atEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
  following = atEnd || (following && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
});
$("stop").addEventListener("click", () => running?.abort());
$("turns").addEventListener("click", ({ target }) => {
  if (target.matches(".regenerate")) regenerate();
});
$("examples").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  focusBox();
  ask(target.textContent, () => {});
});
$("new-chat").addEventListener("click", () => {
  running?.abort();
  while (turns.length) pop();
  $("error").textContent = $("announcer").textContent = "";
  focusBox();
});
$("open-settings").addEventListener("click", async () => {
  if (await editSettings()) connect();
});
// A phone may discard a hidden page with no further event.
for (const event of ["pagehide", "visibilitychange"]) {
  window.addEventListener(event, () => thisTab.save("chat", { turns, draft: box.value }));
}

const saved = thisTab.load("chat", { turns: [], draft: "" });
for (const turn of saved.turns) push(new Turn(turn));
setDraft(saved.draft);
connect();
