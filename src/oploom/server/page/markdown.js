// Markdown's blocks. Each reader takes the lines and a position, and returns the block that
// starts there as [node, end], or nothing.

import { element, patch } from "./dom.js";
import { renderInline } from "./inline.js";

// Each level reads its lines again, so this limit keeps the time linear.
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const TAB = 4;

const FENCE = /^(?:(`{3,})([^`]*)|(~{3,})(?!~)([^]*))$/;
const HEADING = /^(#{1,6})[ \t]/;
const MARKER = /^(?:[-*+]|(\d{1,9})[.)])(?:[ \t]|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;

/** Shows a text that only grows. */
export class MarkdownView {
  #root;
  #settledLines = 0;
  #lastSettled = null;

  constructor(root) {
    this.#root = root;
  }

  show(text) {
    const blocks = readBlocks(text.split(/\r\n?|\n/).slice(this.#settledLines), 0);
    const first = () => (this.#lastSettled ? this.#lastSettled.nextSibling : this.#root.firstChild);
    patch(this.#root, blocks.map(([node]) => node), first());
    // More text can change the last block, or join it to the one before, but no other.
    const settled = blocks.slice(0, -2);
    settled.forEach(() => (this.#lastSettled = first()));
    this.#settledLines += settled.at(-1)?.[1] ?? 0;
  }
}

function readBlocks(lines, depth) {
  const readers = depth < MAX_DEPTH ? READERS : [readParagraph];
  const blocks = [];
  for (let at = 0; at < lines.length; at++) {
    if (isBlank(lines[at])) continue;
    let block;
    readers.some((read) => (block = read(lines, at, depth)));
    blocks.push(block);
    at = block[1] - 1;
  }
  return blocks;
}

const READERS = [
  readIndentedCode, readFence, readHeading, readRule, readQuote, readList, readTable, readParagraph,
];

function readIndentedCode(lines, at, depth) {
  // Within a list, models indent too freely for it to mean code.
  if (depth > 0 || indentOf(lines[at]) < TAB || opensBlock(lines, at)) return;
  const end = skip(lines, at, (line) => isBlank(line) || indentOf(line) >= TAB);
  const text = lines.slice(at, end).map((line) => dedent(line, TAB)).join("\n");
  return [codeBlock("", text.trimEnd()), end];
}

function readFence(lines, at) {
  const match = FENCE.exec(lines[at].trim());
  if (!match) return;
  const [fence, info] = match[1] ? match.slice(1) : match.slice(3);
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const indent = indentOf(lines[at]);
  const end = skip(lines, at + 1, (line) => indentOf(line) >= indent + TAB || !closes(line.trim()));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, indent)).join("\n");
  return [codeBlock(info.trim().split(" ")[0], text), end + 1];
}

function codeBlock(language, text) {
  const copy = element("button", { className: "copy", type: "button" }, ["Copy"]);
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [language]), copy]),
    element("pre", { tabIndex: 0, dir: "ltr" }, [element("code", {}, [text])]),
  ]);
}

function readHeading(lines, at) {
  const line = lines[at].trim();
  const level = HEADING.exec(line)?.[1].length;
  if (!level) return;
  const title = line.slice(level).replace(/ #+$/, "").trim();
  return [element(`h${level}`, {}, renderInline(title)), at + 1];
}

function readRule(lines, at) {
  if (isRule(lines[at])) return [element("hr"), at + 1];
}

function readQuote(lines, at, depth) {
  const end = skip(lines, at, isQuoted);
  if (end === at) return;
  const inner = lines.slice(at, end).map((line) => line.trimStart().replace(/^> ?/, ""));
  return [container("blockquote", inner, depth), end];
}

function readList(lines, at, depth) {
  const first = markerOf(lines[at]);
  if (!first) return;
  const list = first.number ? element("ol", { start: Number(first.number) }) : element("ul");
  let marker = first;
  while (marker && !marker.number === !first.number) {
    const { indent, width } = marker;
    const end = skip(lines, at + 1, (line, index) => {
      // Two columns are enough to nest, even under a wider marker.
      if (isBlank(line) || indentOf(line) >= indent + 2) return true;
      return !isBlank(lines[index - 1]) && !opensBlock(lines, index);
    });
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, indent + width));
    list.append(container("li", [lines[at].trimStart().slice(width), ...rest], depth));
    at = end;
    marker = markerOf(lines[at] ?? "");
  }
  return [list, at];
}

function markerOf(line) {
  const match = !isRule(line) && MARKER.exec(line.trimStart());
  return match && { indent: indentOf(line), width: match[0].length, number: match[1] };
}

function container(tag, lines, depth) {
  return element(tag, {}, readBlocks(lines, depth + 1).map(([node]) => node));
}

function readTable(lines, at) {
  const alignments = alignmentsOf(lines, at);
  if (!alignments) return;
  const row = (tag, line) => element("tr", {}, splitCells(line).map((text, column) =>
    element(tag, { className: alignments[column] ?? "" }, renderInline(text))));
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const table = element("table", {}, [
    element("thead", {}, [row("th", lines[at])]),
    element("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line))),
  ]);
  return [element("div", { className: "table", tabIndex: 0 }, [table]), end];
}

function alignmentsOf(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const rules = splitCells(lines[at + 1]).map((cell) => ALIGNMENT.exec(cell));
  if (!rules.every(Boolean) || rules.length !== splitCells(lines[at]).length) return;
  return rules.map(([, left, right]) => (right ? (left ? "center" : "right") : ""));
}

function splitCells(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  if (cells.length > MAX_COLUMNS) cells.push(cells.splice(MAX_COLUMNS - 1).join("|"));
  return cells.map((cell) => cell.replaceAll("\\|", "|").trim());
}

function readParagraph(lines, at) {
  const end = skip(lines, at + 1, (line, index) =>
    !isBlank(line) && !underlineLevel(line) && !opensBlock(lines, index));
  const spans = renderInline(lines.slice(at, end).map((line) => line.trim()).join("\n"));
  const level = underlineLevel(lines[end] ?? "");
  return level ? [element(`h${level}`, {}, spans), end + 1] : [element("p", {}, spans), end];
}

function underlineLevel(line) {
  return /^={3,}$/.test(line.trim()) ? 1 : /^-{3,}$/.test(line.trim()) ? 2 : 0;
}

function opensBlock(lines, at) {
  const line = lines[at].trim();
  const marked = [FENCE, HEADING, MARKER].some((pattern) => pattern.test(line));
  return marked || isQuoted(line) || isRule(line) || alignmentsOf(lines, at);
}

function isRule(line) {
  return /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/\s/g, ""));
}

function isQuoted(line) {
  return line.trimStart().startsWith(">");
}

function isBlank(line) {
  return !line.trim();
}

/** The first position from `at` whose line does not belong. */
function skip(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB)).length;
}

function dedent(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t")) {
    columns -= line[at++] === "\t" ? TAB : 1;
  }
  return line.slice(at);
}
