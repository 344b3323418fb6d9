// Every node that shows a model's text is made here, so that text is never parsed as HTML.

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** Make the children of `parent`, from `old` on, look like `nodes`. Kept nodes keep the
 * reader's selection, focus and scroll position. */
export function patch(parent, nodes, old = parent.firstChild) {
  for (const node of nodes) {
    if (!old) {
      parent.append(node);
      continue;
    }
    const next = old.nextSibling;
    if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
      old.replaceWith(node);
    } else if (!(old instanceof HTMLButtonElement)) {  // A button may be saying "Copied".
      patch(old, [...node.childNodes]);
    }
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}
