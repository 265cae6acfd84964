// Whatever comes from one source line has the same `data-at`.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function mark(name, element) {
  all(`.${name}`).forEach((other) => other.classList.remove(name));
  const kin = element ? all(`[data-at="${element.dataset.at}"]`, element.closest("article")) : [];
  kin.forEach((other) => other.classList.add(name));
  return kin;
}

function choose(element) {
  const kin = mark("chosen", element);
  for (const pane of element ? all(".pane", element.closest("article")) : []) {
    const own = kin.filter((other) => pane.contains(other));
    const best = own.find((other) => other.matches(".steady:not(.other, .sync)")) ?? own[0];
    if (!best || pane.contains(element)) continue;
    // Stop at the top of a row, so that none is cut in half.
    const top = Math.min(best.offsetTop - pane.clientHeight / 3, pane.scrollHeight - pane.clientHeight);
    pane.scrollTop = [...pane.children].findLast((row) => row.offsetTop <= top)?.offsetTop ?? 0;
  }
}

document.addEventListener("mouseover", (event) => mark("lit", event.target.closest("[data-at]")));
document.addEventListener("click", (event) => choose(event.target.closest("[data-at]")));

function show(index) {
  all("article").forEach((article, other) => (article.hidden = other !== index));
  all("nav button").forEach((button, other) => button.setAttribute("aria-pressed", other === index));
  const article = all("article")[index];
  choose(article?.querySelector(".finding") ?? article?.querySelector(".chip.matrix"));
}

all("nav button").forEach((button, index) =>
  button.addEventListener("click", (event) => {
    event.stopPropagation();
    show(index);
  }),
);
show(0);
