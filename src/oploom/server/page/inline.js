// The Markdown within a block: code, emphasis and links, in one pass.

import { element } from "./dom.js";

// Bounds both the search for an opener and the depth of the result.
const MAX_OPENERS = 16;

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /(?<bracket>!?\[)/,
    /\]\((?<target>(?:[^\s()]|\([^\s()]*\)){0,2048})(?: "[^"\n]*")?\)/,
    /<(?<angled>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()[\]`"]|\([^\s<>()]*\)){1,2048}(?<![.,:;!?*_~']))/,
    /(?<closing>\])/,
  ].map((part) => part.source).join("|"),
  "g",
);
const SPACE = /^\s?$/;
const PUNCTUATION = /[\p{P}\p{S}]/u;

export function renderInline(text) {
  const spans = new Spans();
  const lastTicks = new Map([...text.matchAll(/`+/g)].map((run) => [run[0].length, run.index]));
  let done = 0;
  while (true) {
    TOKEN.lastIndex = done;
    const token = TOKEN.exec(text);
    spans.add(text.slice(done, token?.index));
    if (!token) return spans.nodes;
    done = TOKEN.lastIndex;
    const { escaped, ticks, run, bracket, target, angled, bare, closing } = token.groups;
    const address = angled ?? bare;
    if (ticks && lastTicks.get(ticks.length) >= done) {
      const end = findTicks(text, done, ticks);
      spans.add(code(text.slice(done, end)));
      done = end + ticks.length;
    } else if (run) {
      spans.addRun(run, text.charAt(token.index - 1), text.charAt(done));
    } else if (bracket) {
      spans.open({ mark: "[" }, bracket);
    } else if (closing || target !== undefined) {
      spans.closeBracket(token[0], target);
    } else {
      spans.add(address && isSafe(address) ? link(address, [address]) : (escaped ?? token[0]));
    }
  }
}

/** Strings and elements, with the marks among them that a later one may close. */
class Spans {
  nodes = [];
  #openers = [];

  add(node) {
    if (node) this.nodes.push(node);
  }

  open(opener, text) {
    if (this.#openers.length === MAX_OPENERS) this.#openers.shift();
    this.#openers.push({ ...opener, index: this.nodes.length });
    this.nodes.push(text);
  }

  addRun(run, before, after) {
    const mark = run[0];
    if (mark === "~" ? run.length !== 2 : run.length > 3) return this.add(run);
    const [left, right] = [flanks(after, before), flanks(before, after)];
    // An underscore inside a word, as in snake_case, is no mark.
    const opens = left && (mark !== "_" || !right || PUNCTUATION.test(before));
    const closes = right && (mark !== "_" || !left || PUNCTUATION.test(after));
    const delimiter = { mark, length: run.length, twoWay: opens && closes };
    const rest = closes ? this.#closeRun(delimiter, run) : run;
    if (opens && rest) this.open(delimiter, rest);
    else this.add(rest);
  }

  closeBracket(text, target) {
    const place = this.#openers.findLastIndex((opener) => opener.mark === "[");
    if (place < 0) return this.add(text);
    const [{ index }] = this.#openers.splice(place, 1);
    if (!isSafe(target)) return this.add(text);
    this.#openers.length = place;
    // An image becomes a link too, so that nothing is fetched unasked.
    const label = this.nodes.splice(index).slice(1);
    this.add(link(target, label.length ? label : [target]));
  }

  /** Returns what is left of the run. */
  #closeRun(closer, rest) {
    while (rest) {
      const place = this.#openers.findLastIndex((opener) => pairs(opener, closer));
      if (place < 0) break;
      const { index } = this.#openers[place];
      const used = Math.min(2, rest.length, this.nodes[index].length);
      const tag = closer.mark === "~" ? "s" : used === 2 ? "strong" : "em";
      this.add(element(tag, {}, this.nodes.splice(index + 1)));
      this.nodes[index] = this.nodes[index].slice(used);
      this.#openers.length = this.nodes[index] ? place + 1 : place;
      rest = rest.slice(used);
    }
    return rest;
  }
}

function flanks(inner, outer) {
  if (SPACE.test(inner)) return false;
  return !PUNCTUATION.test(inner) || SPACE.test(outer) || PUNCTUATION.test(outer);
}

/** CommonMark's rule of three keeps the middle of *a**b**c* apart from its ends. */
function pairs(opener, closer) {
  const clash = (opener.twoWay || closer.twoWay) && opener.length + closer.length === 3;
  return opener.mark === closer.mark && !clash;
}

function findTicks(text, start, ticks) {
  const runs = /`+/g;
  runs.lastIndex = start;
  while (runs.exec(text)[0] !== ticks);
  return runs.lastIndex - ticks.length;
}

function code(text) {
  const padded = text.startsWith(" ") && text.endsWith(" ") && text.trim();
  return element("code", {}, [padded ? text.slice(1, -1) : text]);
}

function isSafe(address = "") {
  return /^(https?:\/\/|mailto:)/i.test(address);
}

function link(href, label) {
  const node = element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);
  for (const inner of node.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  return node;
}
