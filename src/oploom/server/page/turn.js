// A question and its reply.

import { MarkdownView } from "./markdown.js";

const COPIED_MS = 1500;
// Tokens that arrive closer together than this came in one piece, and show no rate.
const SHORTEST_SPAN_MS = 20;

export class Turn {
  node = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #reasoning = this.node.querySelector(".reasoning");
  #reasoningView = new MarkdownView(this.#reasoning.querySelector(".markdown"));
  #answerView = new MarkdownView(this.node.querySelector(".answer"));
  #thinking = false;

  constructor({ question, reasoning = "", answer = "", note = "" }) {
    Object.assign(this, { question, reasoning, answer, note, busy: false });
    this.node.querySelector(".question").textContent = question;
    this.node.addEventListener("click", ({ target }) => {
      if (!target.matches(".copy")) return;
      copy(target, target.closest("figure")?.querySelector("code").textContent ?? this.answer);
    });
  }

  toJSON() {
    const { question, reasoning, answer, note } = this;
    return { question, reasoning, answer, note };
  }

  get isEmpty() {
    return !this.answer && !this.reasoning;
  }

  get messages() {
    const reply = { role: "assistant", content: this.answer };
    if (this.reasoning) reply.reasoning_content = this.reasoning;
    return [{ role: "user", content: this.question }, reply];
  }

  async receive(chunks, onChange) {
    const times = { asked: performance.now() };
    let usage, finishReason;
    for await (const chunk of chunks) {
      const { delta, finish_reason } = chunk.choices[0] ?? {};
      usage = chunk.usage ?? usage;
      finishReason = finish_reason ?? finishReason;
      times.last = performance.now();
      times.first ??= times.last;
      if (!delta) continue;
      this.answer += delta.content ?? "";
      this.reasoning += delta.reasoning_content ?? "";
      onChange();
    }
    const cut = finishReason === "length" ? ["Cut short by the token limit"] : [];
    this.note = [...cut, ...describeSpeed(usage.completion_tokens, times)].join(" · ");
  }

  draw() {
    // Reasoning opens as it starts and folds as it ends. In between, the reader decides.
    const thinking = this.busy && Boolean(this.reasoning) && !this.answer;
    if (thinking !== this.#thinking) this.#reasoning.open = !this.answer;
    this.#thinking = thinking;
    this.#reasoning.hidden = !this.reasoning;
    this.#reasoningView.show(this.reasoning);
    this.#answerView.show(this.answer);
    this.node.querySelector(".note").textContent = this.note;
    this.node.setAttribute("aria-busy", this.busy);
  }
}

function describeSpeed(tokens, { asked, first, last }) {
  const span = last - first;
  const rate = span < SHORTEST_SPAN_MS ? tokens / (last - asked) : (tokens - 1) / span;
  return [
    tokens === 1 ? "1 token" : `${tokens} tokens`,
    `${(1000 * rate).toFixed(1)} tokens/s`,
    `first in ${((first - asked) / 1000).toFixed(2)} s`,
  ];
}

function copy(button, text) {
  // navigator.clipboard does not exist on plain HTTP, which is how a phone reaches the server.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  button.textContent = document.execCommand("copy") ? "Copied" : "Cannot copy";
  document.removeEventListener("copy", fill);
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}
